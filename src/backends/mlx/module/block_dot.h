#pragma once

// The arithmetic of our one Metal kernel. This text is compiled twice: by Metal as the program
// runs, and as C++ by the tests. So it keeps to C++14, includes nothing, and leaves the types of
// its pointers open, since Metal's have address spaces. blocks.h gives the arrays' layouts.
namespace pd_metal {

enum { kLanes = 32, kRowsAtOnce = 4, kRun = 16 };  // a run of codes fills `bits` 16-bit words

struct RowSums {
  float of[kRowsAtOnce];
};

// One lane's share of the products of `x` with the rows from `first` on. Any past `last` repeat it.
template <int kBits, class Codes, class Groups, class Blocks, class Input>
RowSums lane_sums(Codes codes, Groups groups, Blocks blocks, Input x, int cols, long first,
                  long last, int lane) {
  constexpr bool kAffine = kBits % 3 != 0;
  constexpr bool kWideGroups = kBits == 4 || kBits == 5;
  constexpr int kMask = (1 << kBits) - 1;
  const int runs = cols / kRun;
  RowSums sums = {};
  for (int run = lane; run < runs; run += kLanes) {
    // A code is masked where it lies in its word, and its input is divided to match.
    float shifted[kRun];
    float total = 0;
    for (int i = 0; i < kRun; ++i) {
      const float number = x[run * kRun + i];
      total += number;
      shifted[i] = number / float(1 << (i * kBits % 16));
    }
    for (int row = 0; row < kRowsAtOnce; ++row) {
      const long at = (first + row < last ? first + row : last) * runs + run;
      float dot = 0;
      for (int i = 0; i < kRun; ++i) {
        const long word = at * kBits + i * kBits / 16;
        const int shift = i * kBits % 16;
        int code = codes[word] & (kMask << shift);
        if (shift + kBits > 16) code |= (codes[word + 1] & (kMask >> (16 - shift))) << 16;
        dot += float(code) * shifted[i];
      }
      const long block = at >> 4;
      if (kAffine) {
        const int group_scale = kWideGroups ? groups[at & ~1L] : groups[at] & 15;
        const int group_min = kWideGroups ? groups[at | 1] : (groups[at] >> 4) & 15;
        sums.of[row] += float(blocks[2 * block]) * float(group_scale) * dot +
                        float(blocks[2 * block + 1]) * float(group_min) * total;
      } else {
        sums.of[row] +=
            float(blocks[block]) * float(groups[at]) * (dot - float(1 << (kBits - 1)) * total);
      }
    }
  }
  return sums;
}

}  // namespace pd_metal
