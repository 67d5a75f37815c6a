#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace pd::test {

// What goes wrong with one request for a file's content.
enum class Fault {
  kCut,          // the connection closes after kBytesBeforeFault
  kStall,        // the server falls silent after kBytesBeforeFault
  kCorrupt,      // the last byte is wrong
  kTooLong,      // more bytes than were announced
  kIgnoreRange,  // the whole file, whatever part was asked for
  kUnavailable,  // HTTP 503
};

inline constexpr std::size_t kBytesBeforeFault = 10'000;

// What a MockHub serves. Change it only while no request is in flight.
struct MockModel {
  std::string id = "Acme/Tiny-Chat";
  std::string commit = std::string(40, 'a');
  std::map<std::string, std::string> files;
  std::map<std::string, std::deque<Fault>> faults;       // by file; a request uses up one
  std::map<std::string, std::deque<Fault>> head_faults;  // the same, for a range that has an end
  // The headers of each 429 that the next requests for weights get.
  std::deque<std::map<std::string, std::string>> limits;

  bool mirror = false;        // serves files itself, with plain headers
  std::string token;          // if not empty, the model is gated behind it
  std::string expired_token;  // is refused whatever is asked for
  // If not empty, each is sent in place of the truth.
  std::string listing;
  std::string etag;
  std::string size;
  std::string redirect;
  int status = 0;
};

struct SeenRequest {
  std::string method;
  std::string path;
  std::string range;
  std::string authorization;
  bool at_store = false;

  bool reads_head() const { return !range.empty() && !range.ends_with('-'); }
};

// A hub on loopback that behaves as the real one does: it redirects a wrongly capitalised id, sends
// small files to a relative address, and sends weights to a store with another origin.
class MockHub {
 public:
  MockHub();
  ~MockHub();

  std::string endpoint() const;
  void stop();

  // The requests since the last call.
  std::vector<SeenRequest> take_requests();
  std::string etag_of(const std::string& name) const;

  MockModel model;

 private:
  struct Servers;
  std::unique_ptr<Servers> servers_;
};

}  // namespace pd::test
