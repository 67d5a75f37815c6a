pd_library(pd_remote
  SOURCES call.cpp identity.cpp peer.cpp pull.cpp remote.cpp wire.cpp
  PUBLIC pd_device
  PRIVATE CURL::libcurl PkgConfig::xxhash)
