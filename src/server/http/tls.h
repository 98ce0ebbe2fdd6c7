#pragma once

#include <memory>
#include <optional>
#include <string>

using SSL_CTX = struct ssl_ctx_st;  // NOLINT(readability-identifier-naming): OpenSSL's.

namespace winnow {

// vLLM's --ssl-* flags. The files are PEM.
struct TlsOptions {
  std::optional<std::string> certfile;
  std::optional<std::string> keyfile;  // By default the key is in `certfile`.
  std::optional<std::string> ca_certs;
  std::optional<std::string> ciphers;
  int cert_reqs = 0;  // A client's certificate is ignored (0), checked if there is one (1), or required (2).
};

using TlsContext = std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)>;

// Null if the options ask for no TLS. Throws Error, naming the flag.
TlsContext MakeTlsContext(const TlsOptions& options);

}  // namespace winnow
