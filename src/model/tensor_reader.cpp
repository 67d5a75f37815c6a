#include "model/tensor_reader.h"

#include <algorithm>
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
  const std::size_t tables =
      spec.embedding_parameters() * (spec.tied_embeddings ? 1 : 2) + spec.layer_table_parameters();
  const std::size_t needed = (spec.layer_parameters() + tables) * size_of(type);
  if (const std::size_t free = available_memory(); needed > free) {
    fail("the weights need {} of memory as {}, and {} is free; use a smaller model or type",
         format_bytes(needed), name_of(type), format_bytes(free));
  }
}

TensorReader::TensorReader(Model& model, const TensorTable& table, int threads, bool shapes_only)
    : model_(model), table_(table), threads_(threads), shapes_only_(shapes_only) {
  for (const std::string& prefix : table.prefixes) {
    prefix_ = prefix;
    if (has(Role::kEmbedding) || has(Role::kFinalNorm)) return;
  }
  prefix_ = table.prefixes.front();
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
    if (model_.source->has(name)) return {&place, name, true};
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

Matrix TensorReader::matrix(const WantedTensor& wanted) {
  const Found found = find(wanted);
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
  if (found.place->form == TensorPlace::kPlusOne) {
    for (float& value : values) value += 1;
  }

  // Files that keep it in different ways must describe it alike.
  if (stacked || found.place->form != TensorPlace::kWhole) {
    stored = {DType::kF32, 1, wanted.rows};
    std::byte* data = model_.converted.emplace_back(stored.bytes()).data();
    std::memcpy(data, values.data(), stored.bytes());
    stored.data = data;
  }
  model_.stored.emplace_back(usual_name(wanted.role, wanted.layer), stored);
  return values;
}

}  // namespace pd
