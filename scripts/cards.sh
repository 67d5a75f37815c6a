#!/usr/bin/env bash
# Prints the generations of this machine's NVIDIA cards, such as "8|12"; "none" if it has no card; or
# nothing if there is a card and no driver to ask.

if [ -e /dev/nvidiactl ] || nvidia-smi -L >/dev/null 2>&1 ||
  grep -qs '^pci:v000010DE.*bc03' /sys/bus/pci/devices/*/modalias; then
  majors=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null) || majors=
  echo "$majors" | cut -d. -f1 | sort -u | paste -s -d '|' -
else
  echo none
fi
