// The only file that sees Asio and Beast, which are slow to compile.
#include "server/http.h"

#include <sys/resource.h>

#include <algorithm>
#include <cctype>
#include <chrono>
#include <exception>
#include <thread>
#include <type_traits>
#include <unordered_set>
#include <utility>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http.hpp>

#include "base/error.h"
#include "base/log.h"

namespace winnow {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::awaitable;
using asio::use_awaitable;
using asio::ip::tcp;
using boost::system::error_code;
using boost::system::system_error;

constexpr uint64_t kMaxBodyBytes = uint64_t{256} << 20;  // A prompt of a million tokens takes about 8 MB.
constexpr uint32_t kMaxHeaderBytes = uint32_t{64} << 10;
constexpr uint64_t kReadBytes = uint64_t{64} << 10;
constexpr size_t kReadAheadBytes = size_t{16} << 10;
constexpr auto kAcceptPause = std::chrono::milliseconds(100);

void LogFailure(const std::exception_ptr& failure) {
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const system_error&) {  // NOLINT(bugprone-empty-catch): the client has gone, as clients do.
  } catch (const std::exception& error) {
    LogError("A connection failed: {}", error.what());
  }
}

void CopyHead(const http::request_header<>& head, HttpRequest& request) {
  const std::string_view target = head.target();
  request.method = head.method() == http::verb::head ? "GET" : std::string_view(head.method_string());
  request.path = target.substr(0, target.find('?'));
  for (const auto& field : head) {
    std::string name(field.name_string());
    std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
    request.headers[name] = field.value();
  }
}

template <typename Work>
awaitable<std::invoke_result_t<Work&>> Invoke(Work& work) {
  co_return work();
}

// One client's socket. Its methods run on the network thread.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(tcp::socket socket, HttpHandler& handler, asio::thread_pool& workers)
      : socket_(std::move(socket)), alarm_(socket_.get_executor()), handler_(handler), workers_(workers) {}

  awaitable<void> Serve() {
    socket_.set_option(tcp::no_delay(true));
    socket_.non_blocking(true);
    do {
      HttpRequest request;
      std::optional<HttpResponse> refusal = co_await Read(request);
      answering_ = true;
      if (refusal) {
        co_await Write(std::move(*refusal));
      } else {
        co_await Answer(std::move(request));
      }
      answering_ = false;
    } while (keep_alive_ && socket_.is_open());
  }

  void CloseWhenIdle() {
    keep_alive_ = false;
    if (!answering_) Close();
  }

  void Close() {
    error_code ignored;
    socket_.close(ignored);  // NOLINT(bugprone-unused-return-value): it returns `ignored`.
    alarm_.cancel();
  }

 private:
  // Returns the response to a request that cannot be read. Throws if the client has gone.
  awaitable<std::optional<HttpResponse>> Read(HttpRequest& request) {
    http::request_parser<http::string_body> parser;
    parser.header_limit(kMaxHeaderBytes);
    parser.body_limit(kMaxBodyBytes);
    auto& message = parser.get();
    keep_alive_ = head_only_ = false;

    error_code error;
    auto token = asio::redirect_error(use_awaitable, error);
    co_await http::async_read_header(socket_, input_, parser, token);
    CopyHead(message, request);
    headers_ = handler_.Headers(request);
    if (!error && boost::beast::iequals(message[http::field::expect], "100-continue")) {
      constexpr std::string_view kContinue = "HTTP/1.1 100 Continue\r\n\r\n";
      co_await asio::async_write(socket_, asio::buffer(kContinue), use_awaitable);
    }
    if (!error) {
      // Beast reads as much as the buffer has room for, which would otherwise stay at 512 bytes.
      input_.reserve(std::min(parser.content_length().value_or(kReadBytes), kReadBytes));
      co_await http::async_read(socket_, input_, parser, token);
    }

    if (error == http::error::body_limit) {
      co_return handler_.Refuse(request, 413, fmt::format("The request's body is over {} MiB.", kMaxBodyBytes >> 20));
    }
    if (error == http::error::header_limit) {
      co_return handler_.Refuse(request, 431,
                                fmt::format("The request's headers are over {} KiB.", kMaxHeaderBytes >> 10));
    }
    if (error) {
      const bool malformed = error.category() == make_error_code(http::error::bad_method).category() &&
                             error != http::error::end_of_stream && error != http::error::partial_message;
      if (!malformed) throw system_error(error);
      co_return handler_.Refuse(request, 400, fmt::format("The request is not valid HTTP: {}.", error.message()));
    }

    version_ = message.version();
    keep_alive_ = message.keep_alive();
    head_only_ = message.method() == http::verb::head;
    request.body = std::move(message.body());
    co_return std::nullopt;
  }

  awaitable<void> Answer(HttpRequest request) {
    const std::function<void()> wake = [connection = weak_from_this(), executor = socket_.get_executor()] {
      asio::post(executor, [connection] {
        if (const auto self = connection.lock()) self->Wake();
      });
    };
    auto handle = [&] { return handler_.Handle(std::exchange(request, {}), wake); };
    HttpReply reply;
    if (request.body.empty()) {
      reply = handle();
    } else {
      reply = co_await OnWorker(handle);
    }
    if (auto* response = std::get_if<HttpResponse>(&reply)) co_return co_await Write(std::move(*response));

    watching_ = true;
    WatchForHangUp();
    if (auto* stream = std::get_if<std::unique_ptr<EventStream>>(&reply)) {
      co_await Write(**stream);
    } else {
      co_await Write(*std::get<std::unique_ptr<DeferredResponse>>(reply));
    }
    watching_ = false;
    if (socket_.is_open()) socket_.cancel();
  }

  awaitable<void> Write(HttpResponse response) {
    http::response<http::string_body> message;
    message.version(version_);
    message.result(response.status);
    message.set(http::field::content_type, response.content_type);
    for (const auto& [name, value] : headers_) message.set(name, value);
    message.keep_alive(keep_alive_);
    message.content_length(response.body.size());
    if (!head_only_) message.body() = std::move(response.body);
    http::response_serializer<http::string_body> serializer(message);
    co_await http::async_write(socket_, serializer, use_awaitable);
  }

  awaitable<void> Write(DeferredResponse& deferred) {
    auto poll = [&] { return deferred.Poll(); };
    while (socket_.is_open()) {
      std::optional<HttpResponse> response = co_await OnWorker(poll);
      if (response) co_return co_await Write(std::move(*response));
      co_await Sleep();
    }
  }

  awaitable<void> Write(EventStream& stream) {
    const bool chunked = version_ >= 11;  // An HTTP/1.0 proxy learns of the end when the connection closes.
    keep_alive_ = keep_alive_ && chunked;
    http::response<http::string_body> head(http::status::ok, version_);
    head.set(http::field::content_type, "text/event-stream; charset=utf-8");
    head.set(http::field::cache_control, "no-cache");
    for (const auto& [name, value] : headers_) head.set(name, value);
    head.keep_alive(keep_alive_);
    head.chunked(chunked);
    http::response_serializer<http::string_body> serializer(head);
    serializer.split(true);
    co_await http::async_write_header(socket_, serializer, use_awaitable);

    for (bool more = true; more && socket_.is_open();) {
      std::string bytes;
      more = stream.Poll(bytes);
      if (chunked && !bytes.empty()) bytes = fmt::format("{:x}\r\n{}\r\n", bytes.size(), bytes);
      if (chunked && !more) bytes += "0\r\n\r\n";
      if (!bytes.empty()) co_await asio::async_write(socket_, asio::buffer(bytes), use_awaitable);
      if (more) co_await Sleep();
    }
  }

  // A write would reveal a hang-up too, but nothing is written during a prefill, or before a whole response is ready.
  void WatchForHangUp() {
    socket_.async_wait(tcp::socket::wait_read, [connection = weak_from_this()](error_code error) {
      const auto self = connection.lock();
      if (error || !self || !self->watching_) return;
      self->input_.commit(self->socket_.read_some(self->input_.prepare(kReadAheadBytes), error));
      if (error && error != asio::error::would_block) return self->Close();
      if (self->input_.size() < kReadAheadBytes) self->WatchForHangUp();  // What came is the client's next request.
    });
  }

  void Wake() {
    woken_ = true;
    alarm_.cancel();
  }

  // Until the reply is woken or the connection closed.
  awaitable<void> Sleep() {
    if (!woken_ && socket_.is_open()) {
      error_code cancelled;
      alarm_.expires_at(asio::steady_timer::time_point::max());
      co_await alarm_.async_wait(asio::redirect_error(use_awaitable, cancelled));
    }
    woken_ = false;
  }

  template <typename Work>
  awaitable<std::invoke_result_t<Work&>> OnWorker(Work& work) {
    return asio::co_spawn(workers_, Invoke(work), use_awaitable);
  }

  tcp::socket socket_;
  asio::steady_timer alarm_;  // Never expires: cancelling it ends a Sleep.
  HttpHandler& handler_;
  asio::thread_pool& workers_;
  boost::beast::flat_buffer input_;

  // Of the request being answered.
  HttpHeaders headers_;  // For the response.
  unsigned version_ = 11;
  bool answering_ = false;
  bool keep_alive_ = false;
  bool head_only_ = false;
  bool watching_ = false;
  bool woken_ = false;
};

}  // namespace

void RaiseOpenFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

class HttpServer::Listener {
 public:
  Listener(const std::string& host, int port) {
    try {
      const tcp::endpoint endpoint = *tcp::resolver(network_).resolve(host, std::to_string(port)).begin();
      acceptor_.open(endpoint.protocol());
      // Reuse gets past a predecessor's closing connections. Left on, it would let a rival bind while the model loads.
      acceptor_.set_option(tcp::acceptor::reuse_address(true));
      acceptor_.bind(endpoint);
      acceptor_.set_option(tcp::acceptor::reuse_address(false));
    } catch (const system_error& error) {
      throw Error("Cannot listen on {} port {}: {}. Choose another --host or --port.", host, port,
                  error.code().message());
    }
  }

  void Run(HttpHandler& handler) {
    RaiseOpenFileLimit();
    acceptor_.set_option(tcp::acceptor::reuse_address(true));
    acceptor_.listen();
    LogInfo("Listening on {}", Url());

    asio::co_spawn(network_, Accept(handler), LogFailure);
    network_.run();
  }

  void Shut(void (Connection::*close)()) {
    asio::post(network_, [this, close] {
      acceptor_.close();
      for (const auto& connection : connections_) (*connection.*close)();
    });
  }

 private:
  std::string Url() const {
    const tcp::endpoint endpoint = acceptor_.local_endpoint();
    const std::string address = endpoint.address().to_string();
    return fmt::format("http://{}:{}", endpoint.address().is_v6() ? "[" + address + "]" : address, endpoint.port());
  }

  awaitable<void> Accept(HttpHandler& handler) {
    while (acceptor_.is_open()) {
      error_code error;
      tcp::socket socket = co_await acceptor_.async_accept(asio::redirect_error(use_awaitable, error));
      if (!acceptor_.is_open()) break;
      if (error) {
        LogWarning("Cannot accept a connection: {}", error.message());
        asio::steady_timer pause(network_, kAcceptPause);
        co_await pause.async_wait(use_awaitable);
        continue;
      }
      Open(std::make_shared<Connection>(std::move(socket), handler, workers_));
    }
  }

  void Open(const std::shared_ptr<Connection>& connection) {
    connections_.insert(connection);
    asio::co_spawn(network_, connection->Serve(), [this, connection](const std::exception_ptr& failure) {
      LogFailure(failure);
      connection->Close();
      connections_.erase(connection);
    });
  }

  asio::io_context network_{1};
  // Several even on a small machine, so that one long prompt does not hold up the requests behind it.
  asio::thread_pool workers_{std::clamp(std::thread::hardware_concurrency(), 4U, 16U)};
  tcp::acceptor acceptor_{network_};
  std::unordered_set<std::shared_ptr<Connection>> connections_;
};

HttpServer::HttpServer(const std::string& host, int port) : listener_(std::make_unique<Listener>(host, port)) {}

HttpServer::~HttpServer() = default;

void HttpServer::Run(HttpHandler& handler) { listener_->Run(handler); }

void HttpServer::Drain() { listener_->Shut(&Connection::CloseWhenIdle); }

void HttpServer::Stop() { listener_->Shut(&Connection::Close); }

}  // namespace winnow
