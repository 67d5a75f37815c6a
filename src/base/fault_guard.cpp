#include "base/fault_guard.h"

#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <mutex>

namespace pd {

// The handler can take no lock, so slots form a list that only grows, and are used again.
struct FaultGuard::Slot {
  std::atomic<std::byte*> begin = nullptr;  // null while the slot is free
  std::atomic<std::size_t> size = 0;
  std::atomic<bool> tripped = false;
  Slot* next = nullptr;
};

namespace {

struct Guards {
  std::atomic<FaultGuard::Slot*> slots = nullptr;
  std::mutex mutex;  // for all changes but the handler's
  int living = 0;
  bool installed = false;
  struct sigaction previous = {};
};

constinit Guards guards;

// Whether the address is in a guarded mapping, which can now be read.
bool fill_with_zeros(const void* address) {
  for (FaultGuard::Slot* slot = guards.slots; slot; slot = slot->next) {
    std::byte* begin = slot->begin;
    const std::size_t size = slot->size;
    const auto offset =
        reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(begin);
    // The last test is for a slot that changed hands between the two loads.
    if (!begin || offset >= size || begin != slot->begin) continue;
    slot->tripped = true;
    return ::mmap(begin, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) !=
           MAP_FAILED;
  }
  return false;
}

void on_bus_error(int signal, siginfo_t* info, void* context) {
  const bool sent = info->si_code <= 0 || info->si_code == SI_USER;  // and no fault at all
  const int cause = errno;
  const bool mended = !sent && fill_with_zeros(info->si_addr);
  errno = cause;
  const struct sigaction& previous = guards.previous;
  if (mended || (sent && previous.sa_handler == SIG_IGN)) return;
  if (previous.sa_handler == SIG_DFL || previous.sa_handler == SIG_IGN ||
      (previous.sa_flags & SA_RESETHAND) != 0) {
    // A fault happens again on return, and then meets what it would have met without us.
    ::sigaction(signal, &previous, nullptr);
    if (sent) ::raise(signal);
  } else if ((previous.sa_flags & SA_SIGINFO) != 0) {
    previous.sa_sigaction(signal, info, context);
  } else {
    previous.sa_handler(signal);
  }
}

void install_handler() {
  struct sigaction action = {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;  // Go's runtime insists on the second.
  ::sigaction(SIGBUS, nullptr, &guards.previous);
  action.sa_mask = guards.previous.sa_mask;
  guards.installed = ::sigaction(SIGBUS, &action, nullptr) == 0;
}

// If the program has since set a handler of its own, that may pass signals on to ours, so all
// stays.
void remove_handler() {
  struct sigaction current = {};
  ::sigaction(SIGBUS, nullptr, &current);
  if (current.sa_sigaction == on_bus_error) {
    ::sigaction(SIGBUS, &guards.previous, nullptr);
    guards.installed = false;
  } else if (current.sa_handler == SIG_DFL || current.sa_handler == guards.previous.sa_handler) {
    guards.installed = false;
  }
}

}  // namespace

FaultGuard::FaultGuard(std::span<std::byte> mapping) {
  const std::lock_guard lock(guards.mutex);
  slot_ = guards.slots;
  while (slot_ && slot_->begin) slot_ = slot_->next;
  if (!slot_) guards.slots = slot_ = new Slot{.next = guards.slots};
  slot_->tripped = false;
  slot_->size = mapping.size();
  slot_->begin = mapping.data();
  ++guards.living;
  if (!guards.installed) install_handler();
}

FaultGuard::~FaultGuard() {
  const std::lock_guard lock(guards.mutex);
  slot_->begin = nullptr;
  if (--guards.living == 0) remove_handler();
}

bool FaultGuard::tripped() const { return slot_->tripped; }

}  // namespace pd
