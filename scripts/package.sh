#!/usr/bin/env bash
# package.sh          makes build/pd-engine-VERSION-SYSTEM.tar.gz, an install that can be moved
# package.sh PREFIX   installs there instead

source "$(dirname "$0")/common.sh"

bash scripts/build.sh release pd-engine pd
install_in() { .deps/env/bin/cmake --install build --strip --prefix "$1" >/dev/null; }

if [ $# = 1 ]; then
  [ -n "$1" ] || die "name a folder, as in 'make install PREFIX=~/.local'"
  prefix=${1/#\~\//$HOME/}
  install_in "$prefix"
  say "Installed $prefix/bin/pd-engine"
  exit
fi

version=$(build/bin/pd-engine --version | awk 'NR == 1 { print $2 }')
name=pd-engine-$version-$(uname -sm | tr 'A-Z ' 'a-z-')
rm -rf build/package
install_in "build/package/$name"
tar -czf "build/package/archive" -C build/package "$name"
mv build/package/archive "build/$name.tar.gz"
rm -rf build/package
say "Made build/$name.tar.gz"
