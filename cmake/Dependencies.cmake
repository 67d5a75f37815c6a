# Libraries, from the environment that `make` creates or from anywhere else on CMAKE_PREFIX_PATH.

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(CURL REQUIRED)
find_package(fmt CONFIG REQUIRED)
find_package(hwy 1.2 CONFIG REQUIRED)
find_package(indicators CONFIG REQUIRED)
find_package(nlohmann_json 3.11 CONFIG REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(PCRE2 CONFIG REQUIRED COMPONENTS 8BIT)
find_package(spdlog CONFIG REQUIRED)
find_package(utf8proc CONFIG REQUIRED)
# These two ship no CMake package.
pkg_check_modules(libedit REQUIRED IMPORTED_TARGET libedit)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
# Only the header: the package's CMake target would switch on TLS and compression.
find_path(HTTPLIB_INCLUDE_DIR httplib.h REQUIRED)
