pd_library(pd_remote
  SOURCES call.cpp fingerprint.cpp identity.cpp network.cpp peer.cpp pull.cpp remote.cpp
          weights.cpp wire.cpp
  PUBLIC pd_device
  PRIVATE CURL::libcurl PkgConfig::xxhash)
