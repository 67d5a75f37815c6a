#pragma once

#include <cstdint>

#include "model/quantised.h"

// Decoders for one row of GGUF's low-bit, codebook and float types. gguf/types.cpp gives each its
// scheme and the size of its blocks.
namespace pd::encodings {

void decode_q2_k(const std::uint8_t* row, CodedRow& out);
void decode_q3_k(const std::uint8_t* row, CodedRow& out);

void decode_iq4_xs(const std::uint8_t* row, CodedRow& out);
void decode_iq3_s(const std::uint8_t* row, CodedRow& out);
void decode_iq3_xxs(const std::uint8_t* row, CodedRow& out);
void decode_iq2_s(const std::uint8_t* row, CodedRow& out);
void decode_iq2_xs(const std::uint8_t* row, CodedRow& out);
void decode_iq2_xxs(const std::uint8_t* row, CodedRow& out);
void decode_iq1_m(const std::uint8_t* row, CodedRow& out);
void decode_iq1_s(const std::uint8_t* row, CodedRow& out);

void decode_tq1_0(const std::uint8_t* row, CodedRow& out);
void decode_tq2_0(const std::uint8_t* row, CodedRow& out);
void decode_q1_0(const std::uint8_t* row, CodedRow& out);
void decode_q2_0(const std::uint8_t* row, CodedRow& out);

// These give the row a scale of 1. The file may have another, in a tensor of its own.
void decode_mxfp4(const std::uint8_t* row, CodedRow& out);
void decode_nvfp4(const std::uint8_t* row, CodedRow& out);
void decode_f8_e4m3(const std::uint8_t* row, CodedRow& out);

}  // namespace pd::encodings
