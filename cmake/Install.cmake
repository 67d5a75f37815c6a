# An install holds all that it needs but the C library and a GPU's driver, and can be moved.

include(CMakePackageConfigHelpers)

set(origin "$ORIGIN")
if(APPLE)
  set(origin @loader_path)
endif()
set_target_properties(pd-engine pd-ane-probe PROPERTIES INSTALL_RPATH ${origin}/../lib/pd-engine)
set_target_properties(pd PROPERTIES INSTALL_RPATH ${origin}/pd-engine)
install(TARGETS pd-engine pd-ane-probe DESTINATION bin)
install(TARGETS pd EXPORT pd DESTINATION lib)
install(DIRECTORY include/pd DESTINATION include)
install(FILES LICENSE README.md README.zh-CN.md DESTINATION share/pd-engine)
install(DIRECTORY docs examples licenses DESTINATION share/pd-engine)

install(EXPORT pd NAMESPACE pd:: FILE pd-engine-targets.cmake DESTINATION lib/cmake/pd-engine)
write_basic_package_version_file(pd-engine-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/pd-engine-config.cmake ${PROJECT_BINARY_DIR}/pd-engine-config-version.cmake
  DESTINATION lib/cmake/pd-engine)

set(module "")
if(PD_HAVE_MLX)
  set_target_properties(pd_mlx_module PROPERTIES INSTALL_RPATH ${origin})
  install(TARGETS pd_mlx_module DESTINATION lib/pd-engine)
  set(module "$<TARGET_FILE:pd_mlx_module>")
  set(mlx_folder "$<TARGET_FILE_DIR:mlx>")
endif()
install(CODE "
  set(ROOT [[${PROJECT_SOURCE_DIR}]])
  set(PROGRAM [[$<TARGET_FILE:pd-engine>]])
  set(MODULE [[${module}]])
  set(MLX_FOLDER [[${mlx_folder}]])
  set(CUDA_FOLDER [[${CUDAToolkit_BIN_DIR}]])")
install(SCRIPT cmake/BundleLibraries.cmake)
