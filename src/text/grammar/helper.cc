#include "text/grammar/helper.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <system_error>
#include <utility>

#include "base/environment.h"
#include "base/log.h"

namespace winnow::grammar {
namespace {

// It gets the socket, and none of the server's files, signal settings or keys. In a group of its own, it is spared a
// Ctrl-C, after which open requests may still finish. Returns errno.
int Spawn(const std::filesystem::path& program, int socket, pid_t& process) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, socket, STDIN_FILENO);
  for (const int file : {STDOUT_FILENO, STDERR_FILENO})
    posix_spawn_file_actions_addopen(&files, file, "/dev/null", O_WRONLY, 0);
  posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);

  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigaddset(&signals, SIGPROF);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETPGROUP);

  std::string name = "winnow";
  std::string command(kHelperCommand);
  std::string libraries = "LD_LIBRARY_PATH=" + Variable("LD_LIBRARY_PATH").value_or("");
  std::string sanitizer = "ASAN_OPTIONS=handle_segv=0";
  const std::array<char*, 3> arguments = {name.data(), command.data()};
  const std::array<char*, 3> variables = {libraries.data(), sanitizer.data()};
  const int error = posix_spawn(&process, program.c_str(), &files, &attributes, arguments.data(), variables.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  return error;
}

[[noreturn]] void ThrowEnd(int status, const Call& call) {
  if (WIFEXITED(status) && WEXITSTATUS(status) == kOutOfMemoryStatus) {
    throw LimitReached("it takes over {} GiB to work through", kMaxHelperBytes >> 30);
  }
  if (WIFEXITED(status)) throw HelperLost("A grammar's helper process has ended with status {}", WEXITSTATUS(status));
  if (WTERMSIG(status) == SIGPROF) {
    throw LimitReached("it takes over {} s to work through", std::chrono::duration<double>(call.limit).count());
  }
  if (WTERMSIG(status) == SIGSEGV) throw LimitReached("its rules or references are nested too deep");
  throw HelperLost("A grammar's helper process has ended on signal {}", WTERMSIG(status));
}

}  // namespace

Helper::Helper(std::shared_ptr<const HelperSetup> setup, bool background)
    : setup_(std::move(setup)), background_(background) {}

Helper::~Helper() {
  if (process_ != 0) End();
}

Helper::Result Helper::Run(Call call, std::string_view payload, const std::function<bool()>& is_unwanted) {
  if (process_ == 0) Start();
  return Exchange(call, payload, is_unwanted);
}

void Helper::Start() {
  constexpr int kBackgroundNiceness = 10;
  std::array<int, 2> sockets{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot connect to a process for grammars");
  }
  const int error = Spawn(setup_->program, sockets[1], process_);
  close(sockets[1]);
  if (error != 0) {
    close(sockets[0]);
    throw std::system_error(error, std::generic_category(), "cannot start a process for grammars");
  }
  channel_ = Channel(sockets[0]);
  if (background_) setpriority(PRIO_PROCESS, process_, getpriority(PRIO_PROCESS, 0) + kBackgroundNiceness);
  Exchange({Call::Kind::kAddTokens}, setup_->tokens, {});
  Exchange({Call::Kind::kStart}, AsBytes<int32_t>(setup_->eos_tokens), {});
}

Helper::Result Helper::Exchange(Call call, std::string_view payload, const std::function<bool()>& is_unwanted) {
  constexpr int kPollPeriodMs = 20;
  call.payload_bytes = payload.size();
  if (!channel_.Send(AsBytes<Call>({&call, 1}), payload)) ThrowEnd(End(), call);
  for (bool has_warned = false;;) {
    for (pollfd answer{.fd = channel_.socket(), .events = POLLIN};
         is_unwanted && !channel_.HasUnread() && poll(&answer, 1, kPollPeriodMs) <= 0;) {
      if (is_unwanted()) ThrowEnd(End(), call);
    }
    Result result;
    if (!channel_.Receive(&result.answer, sizeof(Answer))) ThrowEnd(End(), call);
    try {
      result.payload.resize(result.answer.payload_bytes);
    } catch (...) {
      End();  // The next call would read this one's answer.
      throw;
    }
    if (!channel_.Receive(result.payload.data(), result.payload.size())) ThrowEnd(End(), call);
    if (result.answer.kind == Answer::Kind::kError) throw Error("{}", result.payload);
    if (result.answer.kind != Answer::Kind::kWarning) return result;
    if (!std::exchange(has_warned, true)) LogWarning("In a request's grammar: {}", result.payload);
  }
}

int Helper::End() {
  kill(process_, SIGKILL);  // One that is already ending keeps its own status.
  int status = 0;
  while (waitpid(process_, &status, 0) < 0 && errno == EINTR) {
  }
  close(channel_.socket());
  process_ = 0;
  ++generation_;
  return status;
}

}  // namespace winnow::grammar
