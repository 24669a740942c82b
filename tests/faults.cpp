// Preloaded into the command by tests, to make things happen at a known moment.
// BITLATHE_FAULT is one of:
//   full           the disk fills after the first write
//   full_later     the same, after twenty
//   pause_writing  the process stops itself after its first write
//   pause_reading  the same, after its first read of a file's contents
#include <sys/syscall.h>
#include <sys/types.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <string_view>

namespace {

bool is_fault(std::string_view name) {
  const char* fault = std::getenv("BITLATHE_FAULT");
  return fault != nullptr && name == fault;
}

}  // namespace

extern "C" ssize_t pwrite(int descriptor, const void* bytes, size_t count, off_t offset) {
  static std::atomic<int> writes;
  const int earlier = writes++;
  const bool is_first = earlier == 0;
  if ((is_fault("full") && !is_first) || (is_fault("full_later") && earlier >= 20)) {
    errno = ENOSPC;
    return -1;
  }
  const ssize_t written =
      ::syscall(SYS_pwrite64, descriptor, bytes, is_first ? (count + 1) / 2 : count, offset);
  if (is_fault("pause_writing") && is_first) std::raise(SIGSTOP);
  return written;
}

extern "C" ssize_t pread(int descriptor, void* bytes, size_t count, off_t offset) {
  static std::atomic_flag has_read;
  const ssize_t got = ::syscall(SYS_pread64, descriptor, bytes, count, offset);
  if (is_fault("pause_reading") && count >= 4096 && !has_read.test_and_set()) std::raise(SIGSTOP);
  return got;
}
