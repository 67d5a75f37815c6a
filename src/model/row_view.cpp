#include "model/row_view.h"

#include <algorithm>

namespace pd {
namespace {

class RowView : public Quantised {
 public:
  RowView(const Quantised& whole, int first, int step, std::vector<int> list)
      : Quantised(whole.scheme(), whole.name()),
        whole_(whole),
        first_(first),
        step_(step),
        list_(std::move(list)) {}

  void decode(int row, CodedRow& out) const override { whole_.decode(at(row), out); }
  std::span<const std::byte> stored(int row) const override { return whole_.stored(at(row)); }
  void release(Range rows) const override {
    if (rows.empty()) return;
    const int first = at(rows.begin);
    const int last = at(rows.end - 1);
    whole_.release({std::min(first, last), std::max(first, last) + 1});
  }

 private:
  int at(int row) const { return list_.empty() ? first_ + row * step_ : list_[row]; }

  const Quantised& whole_;
  int first_;
  int step_;
  std::vector<int> list_;
};

}  // namespace

std::unique_ptr<Quantised> make_row_view(const Quantised& whole, int first, int step) {
  return std::make_unique<RowView>(whole, first, step, std::vector<int>());
}

std::unique_ptr<Quantised> make_row_view(const Quantised& whole, std::vector<int> rows) {
  return std::make_unique<RowView>(whole, 0, 0, std::move(rows));
}

}  // namespace pd
