#include "model/tensor_reader.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/system.h"
#include "base/thread_pool.h"
#include "model/row_view.h"

namespace pd {
namespace {

bool is_stacked(const WantedTensor& wanted, const TensorPlace& place) {
  return wanted.experts > 0 && place.name.find('*') == std::string::npos;
}

bool is_joined(const TensorPlace& place) {
  return place.form == TensorPlace::kJoined || place.form == TensorPlace::kByHead;
}

bool holds_the_same(std::vector<int> stored, std::vector<int> wanted) {
  if (stored.empty() || stored.size() > 3 || std::ranges::min(stored) < 1) return false;
  if (stored.size() == 2 && wanted.size() == 1) {
    return std::int64_t{stored[0]} * stored[1] == wanted[0];
  }
  std::erase(stored, 1);
  std::erase(wanted, 1);
  return stored == wanted;
}

// Number (row, col) of `out` lies row * row_step + col * col_step numbers after `from`.
template <std::size_t kSize>
void copy_strided(const std::byte* from, std::size_t row_step, std::size_t col_step, Range rows,
                  std::size_t cols, std::byte* out) {
  for (std::size_t col = 0; col < cols; ++col) {
    for (std::size_t row = rows.begin; row < rows.end; ++row) {
      std::memcpy(out + (row * cols + col) * kSize,
                  from + (row * row_step + col * col_step) * kSize, kSize);
    }
  }
}

}  // namespace

void require_memory(const ModelSpec& spec, DType type) {
  const std::size_t needed = spec.parameters() * size_of(type);
  if (const std::size_t free = available_memory(); needed > free) {
    fail("the weights need {} of memory as {}, and {} is free; use a smaller model or type",
         format_bytes(needed), name_of(type), format_bytes(free));
  }
}

TensorReader::TensorReader(Model& model, const TensorTable& table, int threads, bool shapes_only)
    : model_(model), table_(table), threads_(threads), shapes_only_(shapes_only) {
  for (const std::string& prefix : table.prefixes) {
    prefix_ = prefix;
    if (has(Role::kEmbedding) || has(Role::kFinalNorm)) break;
    prefix_ = table.prefixes.front();
  }
  // mlx-lm leaves one sign that it has converted a model: [channels, taps, 1] for a convolution.
  for (int layer = 0; layer < model.spec.layer_count(); ++layer) {
    if (model.spec.state_size(layer) == 0) continue;
    const std::vector<int> shape = model.source->stored_shape(find({Role::kConv, layer}).name);
    from_mlx_ = shape.size() == 3 && shape.back() == 1;
    break;
  }
}

bool TensorReader::has(Role role) const { return find({role}).present; }

// If the file has none of the places, the first is the one that the source will complain of.
TensorReader::Found TensorReader::find(const WantedTensor& wanted) const {
  Found first;
  for (const TensorPlace& place : table_.places) {
    if (place.role != wanted.role) continue;
    std::string name = place.name;
    if (const std::size_t star = name.find('*'); star != std::string::npos) {
      name.replace(star, 1, std::to_string(wanted.expert));
    }
    if (name.starts_with('@')) {
      name = fmt::format("{}{}{}.{}", prefix_, table_.layer_prefix, wanted.layer, name.substr(1));
    } else if (name.starts_with('$')) {
      name = prefix_ + name.substr(1);
    }
    if (place.form == TensorPlace::kZeros || model_.source->has(name)) return {&place, name, true};
    if (!first.place) first = {&place, name, false};
  }
  if (!first.place) {
    fail("this kind of file has no {}; use another model", usual_name(wanted.role, wanted.layer));
  }
  return first;
}

TensorReader::Rows TensorReader::rows_of(const WantedTensor& wanted, const TensorPlace& place) {
  if (place.form == TensorPlace::kFused) return {wanted.fused_first, 1, wanted.fused_rows};
  if (place.form == TensorPlace::kAlternating) {
    return {wanted.fused_first / wanted.rows, 2, wanted.fused_rows};
  }
  return {0, 1, wanted.rows};
}

const Matrix& TensorReader::get(const std::string& name, const std::vector<int>& shape) {
  const auto found = read_.find(name);
  if (found != read_.end()) return found->second;
  return read_[name] = model_.source->get(name, shape);
}

Matrix TensorReader::view(const Matrix& whole, int first, int step, int count) {
  if (count == whole.rows) return whole;
  Matrix part = whole;
  part.rows = count;
  if (whole.quantised) {
    part.quantised =
        model_.quantisers.emplace_back(make_row_view(*whole.quantised, first, step)).get();
  } else {
    part.data = whole.row(first);
  }
  return part;
}

// `whole` is one expert's part of a tensor. The copy takes the place of its pages of the file.
Matrix TensorReader::gather(const Matrix& whole, const WantedTensor& wanted, Rows rows,
                            bool transposed) {
  Matrix copy = {whole.type, wanted.rows, wanted.cols};
  if (shapes_only_) return copy;
  if (!std::exchange(has_room_, true)) require_memory(model_.spec, whole.type);
  std::byte* data = model_.converted.emplace_back(copy.bytes()).data();
  const std::size_t size = size_of(whole.type);
  const std::size_t row_step = transposed ? 1 : whole.cols;
  constexpr int kBlock = 16;  // rows whose cache lines are filled together
  const int tasks = ceil_div(copy.rows, kBlock);
  ThreadPool(std::min(threads_, tasks)).run(tasks, [&](int task, int /*thread*/) {
    (size == 4 ? copy_strided<4>
               : copy_strided<2>)(whole.data + rows.first * row_step * size, rows.step * row_step,
                                  transposed ? whole.cols : 1,
                                  {task * kBlock, std::min((task + 1) * kBlock, copy.rows)},
                                  copy.cols, data);
  });
  whole.release({0, whole.rows});
  copy.data = data;
  return copy;
}

std::byte* TensorReader::room_for(const Matrix& copy) {
  if (const std::size_t free = available_memory(); copy.bytes() > free) {
    fail("the weights need more memory than the {} that is free; use a smaller model or type",
         format_bytes(free));
  }
  return model_.converted.emplace_back(copy.bytes()).data();
}

Matrix TensorReader::pick(const Matrix& whole, const std::vector<int>& rows) {
  const auto count = static_cast<int>(rows.size());
  if (std::ranges::is_sorted(rows) && rows.back() - rows.front() == count - 1) {
    return view(whole, rows.front(), 1, count);
  }
  if (whole.quantised) {
    return Matrix::of(*model_.quantisers.emplace_back(make_row_view(*whole.quantised, rows)), count,
                      whole.cols);
  }
  Matrix copy = {whole.type, count, whole.cols};
  if (shapes_only_) return copy;
  std::byte* data = room_for(copy);
  for (int row = 0; row < count; ++row) {
    std::memcpy(data + row * copy.row_bytes(), whole.row(rows[row]), copy.row_bytes());
  }
  whole.release({0, whole.rows});
  copy.data = data;
  return copy;
}

Matrix TensorReader::transpose(const Matrix& matrix) {
  Matrix copy = {matrix.quantised ? DType::kF32 : matrix.type, matrix.cols, matrix.rows};
  if (shapes_only_) return copy;
  const std::size_t size = size_of(copy.type);
  std::vector<std::byte> plain(copy.bytes());
  for (int row = 0; row < matrix.rows; ++row) {
    matrix.read_row(row, &plain[size * row * matrix.cols], copy.type);
  }
  std::byte* data = room_for(copy);
  (size == 4 ? copy_strided<4> : copy_strided<2>)(plain.data(), 1, matrix.cols, {0, copy.rows},
                                                  copy.cols, data);
  copy.data = data;
  return copy;
}

Matrix TensorReader::part_of_joined(const WantedTensor& wanted, const Found& found) {
  const TensorPlace& place = *found.place;
  int total = 0;
  int before = 0;
  int by_head = 0;
  for (const TensorPlace& other : table_.places) {
    const auto sibling = wanted.joined.find(other.role);
    if (other.name != place.name || sibling == wanted.joined.end()) continue;
    if (&other == &place) before = total;
    total += sibling->second;
    if (other.form == TensorPlace::kByHead) by_head += sibling->second;
  }
  const int heads = place.form == TensorPlace::kByHead ? wanted.heads : 1;
  const int each = wanted.joined.at(wanted.role) / heads;
  const Range taken =
      wanted.experts > 0 ? Range{wanted.expert, wanted.expert + 1} : Range{0, heads};
  std::vector<int> rows;
  for (int head = taken.begin; head < taken.end; ++head) {
    for (int i = 0; i < each; ++i) {
      const int within = place.paired ? 2 * i % each + 2 * i / each : i;
      rows.push_back(head * (by_head / heads) + before / heads + within);
    }
  }
  const Matrix part =
      pick(get(found.name, {total, place.transposed ? wanted.rows : wanted.cols}), rows);
  return place.transposed ? transpose(part) : part;
}

Matrix TensorReader::matrix(const WantedTensor& wanted) {
  const Found found = find(wanted);
  if (is_joined(*found.place)) {
    return model_.stored
        .emplace_back(usual_name(wanted.role, wanted.layer), part_of_joined(wanted, found))
        .second;
  }
  const Rows rows = rows_of(wanted, *found.place);
  const bool transposed = found.place->transposed && !model_.source->has(found.name + "_blocks");
  std::vector<int> shape = {rows.total, wanted.cols};
  if (transposed) std::swap(shape[0], shape[1]);
  const int each = shape[0];
  const bool stacked = is_stacked(wanted, *found.place);
  if (stacked) shape.insert(shape.begin(), wanted.experts);
  const Matrix& whole = get(found.name, shape);
  const int first = stacked ? wanted.expert * each : 0;

  if (whole.quantised && transposed) {
    fail("{} is quantised with its inputs first, which is not supported; use another release",
         found.name);
  }
  const Matrix result = transposed || (rows.step > 1 && !whole.quantised)
                            ? gather(view(whole, first, 1, each), wanted, rows, transposed)
                            : view(whole, first + rows.first, rows.step, wanted.rows);
  model_.stored.emplace_back(usual_name(wanted.role, wanted.layer), result);
  return result;
}

std::vector<float> TensorReader::vector(const WantedTensor& wanted) {
  const Found found = find(wanted);
  std::vector<float> values(wanted.rows, 1);
  if (found.place->form == TensorPlace::kOnes) return values;

  const Rows rows = rows_of(wanted, *found.place);
  const bool stacked = is_stacked(wanted, *found.place);
  Matrix stored =
      get(found.name, stacked ? std::vector{wanted.experts, rows.total} : std::vector{rows.total});
  std::vector<float> all(rows.total);
  stored.read_row(stacked ? wanted.expert : 0, all.data());
  for (int i = 0; i < wanted.rows; ++i) values[i] = all[rows.first + i * rows.step];
  finish(values, found.place->form);

  if (stacked || found.place->form != TensorPlace::kWhole) {
    note(wanted.role, wanted.layer, values);
  } else {
    model_.stored.emplace_back(usual_name(wanted.role, wanted.layer), stored);
  }
  return values;
}

std::vector<float> TensorReader::numbers(Role role, int layer, const std::vector<int>& shape) {
  const Found found = find({role, layer});
  std::vector<float> values(static_cast<std::size_t>(rows_in(shape)) * shape.back());
  if (found.place->form == TensorPlace::kZeros) return values;
  const std::vector<int> stored = model_.source->stored_shape(found.name);
  const Matrix& tensor = get(found.name, holds_the_same(stored, shape) ? stored : shape);
  for (std::size_t row = 0; row < tensor.rows; ++row) {
    tensor.read_row(static_cast<int>(row), &values[row * tensor.cols]);
  }
  finish(values, found.place->form);
  const auto count = static_cast<int>(values.size());
  if (role == Role::kRate) {
    note(role, layer, values, DType::kBF16);  // converters disagree on an exponential's last digit
  } else if (tensor.quantised) {
    model_.stored.emplace_back(usual_name(role, layer), tensor);
  } else {
    model_.stored.emplace_back(usual_name(role, layer),
                               Matrix{tensor.type, 1, count, tensor.data, tensor.file});
  }
  return values;
}

void TensorReader::finish(std::vector<float>& values, TensorPlace::Form form) const {
  const bool plus_one =
      form == TensorPlace::kPlusOne || (form == TensorPlace::kPlusOneUnlessMlx && !from_mlx_);
  for (float& value : values) {
    if (plus_one) value += 1;
    if (form == TensorPlace::kNegativeExp) value = static_cast<float>(-std::exp(double{value}));
  }
}

// Files that keep a vector in different ways must describe it alike.
void TensorReader::note(Role role, int layer, const std::vector<float>& values, DType type) {
  Matrix stored = {type, 1, static_cast<int>(values.size())};
  std::byte* data = model_.converted.emplace_back(stored.bytes()).data();
  convert(values.data(), DType::kF32, data, type, values.size());
  stored.data = data;
  model_.stored.emplace_back(usual_name(role, layer), stored);
}

}  // namespace pd
