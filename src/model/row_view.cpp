#include "model/row_view.h"

namespace pd {
namespace {

class RowView : public Quantised {
 public:
  RowView(const Quantised& whole, int first, int step)
      : Quantised(whole.scheme(), whole.name()), whole_(whole), first_(first), step_(step) {}

  void decode(int row, CodedRow& out) const override { whole_.decode(at(row), out); }
  std::span<const std::byte> stored(int row) const override { return whole_.stored(at(row)); }
  void release(Range rows) const override {
    if (!rows.empty()) whole_.release({at(rows.begin), at(rows.end - 1) + 1});
  }

 private:
  int at(int row) const { return first_ + row * step_; }

  const Quantised& whole_;
  int first_;
  int step_;
};

}  // namespace

std::unique_ptr<Quantised> make_row_view(const Quantised& whole, int first, int step) {
  return std::make_unique<RowView>(whole, first, step);
}

}  // namespace pd
