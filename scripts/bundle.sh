#!/usr/bin/env bash
# Puts the program, the conformance suite and the libraries they need in build/bundle, to be copied
# with the checkout to a Linux GPU machine that has no network. It needs a driver and cuBLAS there.

source "$(dirname "$0")/common.sh"

bash scripts/build.sh release pd-engine conformance_test
bundle=build/bundle
rm -rf "$bundle"
mkdir -p "$bundle/lib"
for program in build/bin/pd-engine build/tests/bin/conformance_test; do
  name=$(basename "$program")
  cp "$program" "$bundle/lib/"
  ldd "$program" | awk -v env="$root/.deps/env" 'index($3, env) == 1 { print $3 }' |
    while read -r library; do cp -L "$library" "$bundle/lib/"; done
  cat >"$bundle/$name" <<END
#!/bin/sh
lib=\$(dirname "\$0")/lib
LD_LIBRARY_PATH=\$lib\${LD_LIBRARY_PATH:+:\$LD_LIBRARY_PATH} exec "\$lib/$name" "\$@"
END
  chmod +x "$bundle/$name"
done
.deps/env/bin/*-conda-linux-gnu-strip "$bundle"/lib/*
say "$bundle holds $(du -sh "$bundle" | cut -f1)"
