#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "text/reply/pattern.h"

namespace pd {

// Follows one call from after its opening, and turns its arguments into a JSON object.
class CallReader {
 public:
  // `named` is the tool that the opening has named, if any. Without an opening, a call has to look
  // more like one. Both `syntax` and `tools` must outlive the reader.
  static std::unique_ptr<CallReader> make(const CallSyntax& syntax, const ToolTable& tools,
                                          const ToolTable::Entry* named, bool has_opening);
  virtual ~CallReader() = default;

  // kClosed: the syntax's `close` has been read too.
  enum class Status { kReading, kNotACall, kEnded, kClosed };

  // Adds to the arguments, and takes what it has used from the front of `text`.
  virtual Status read(std::string_view& text, std::string& arguments) = 0;
  // Once it is certain to be a call; null before that.
  virtual const ToolTable::Entry* tool() const = 0;
};

std::unique_ptr<CallReader> make_tagged_reader(const CallSyntax& syntax,
                                               const ToolTable::Entry& tool);

}  // namespace pd
