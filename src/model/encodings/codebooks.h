#pragma once

#include "model/quantised.h"

// The values that GGUF's IQ types give their weights. They are data of the format, from ggml;
// iq_grids.h has the source and its licence.
namespace pd::encodings {

inline constexpr Codebook kIq4Book = {
    {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};

// A grid gives a magnitude, and a code's highest bit is the sign.
inline constexpr Codebook kIq3SBook = {
    {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}};
inline constexpr Codebook kIq3XxsBook = {
    {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62}, 0.25F};
inline constexpr Codebook kIq2Book = {{8, 25, 43, 0, -8, -25, -43, 0}, 0.125F};

// A grid gives -1, 0 or 1. An eighth is added, or taken off if the code's highest bit is set.
// Codes 3 and 7 never occur.
inline constexpr Codebook kIq1Book = {{-7, 1, 9, 1, -9, -1, 7, -1}, 0.125F};

}  // namespace pd::encodings
