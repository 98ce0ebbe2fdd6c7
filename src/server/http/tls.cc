#include "server/http/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <system_error>

#include "base/error.h"

namespace winnow {
namespace {

void RequireUsable(int result, const char* flag, const std::string& value, const char* wanted) {
  if (result == 1) return;
  const unsigned long cause = ERR_get_error();
  ERR_clear_error();
  if (ERR_SYSTEM_ERROR(cause))
    throw Error("{} {}: {}", flag, value, std::generic_category().message(ERR_GET_REASON(cause)));
  const char* reason = ERR_reason_error_string(cause);
  throw Error("{} {} must be {} ({})", flag, value, wanted, reason != nullptr ? reason : "OpenSSL gives no reason");
}

}  // namespace

TlsContext MakeTlsContext(const TlsOptions& options) {
  if (!options.certfile) {
    if (!options.keyfile && !options.ca_certs && !options.ciphers && options.cert_reqs == 0) return {nullptr, nullptr};
    throw Error("The other --ssl-* flags need --ssl-certfile. Without it the server would speak plain HTTP");
  }
  if (options.cert_reqs > 0 && !options.ca_certs)
    throw Error("--ssl-cert-reqs needs --ssl-ca-certs, to check clients by");

  TlsContext owned(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  SSL_CTX* context = owned.get();
  WINNOW_CHECK(context != nullptr);
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return -1; });  // It would ask at the terminal.
  RequireUsable(SSL_CTX_use_certificate_chain_file(context, options.certfile->c_str()), "--ssl-certfile",
                *options.certfile, "a certificate in PEM");
  const std::string key = options.keyfile.value_or(*options.certfile);
  const bool has_key = SSL_CTX_use_PrivateKey_file(context, key.c_str(), SSL_FILETYPE_PEM) == 1;
  RequireUsable(has_key ? SSL_CTX_check_private_key(context) : 0,
                options.keyfile ? "--ssl-keyfile" : "Without --ssl-keyfile,", key,
                "the certificate's key, in PEM and without a password");
  if (const auto& ciphers = options.ciphers) {
    RequireUsable(SSL_CTX_set_cipher_list(context, ciphers->c_str()), "--ssl-ciphers", *ciphers,
                  "OpenSSL's list of ciphers");
  }
  if (const auto& file = options.ca_certs) {
    RequireUsable(SSL_CTX_load_verify_locations(context, file->c_str(), nullptr), "--ssl-ca-certs", *file,
                  "certificates in PEM");
  }
  constexpr int kModes[] = {SSL_VERIFY_NONE, SSL_VERIFY_PEER, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT};
  SSL_CTX_set_verify(context, kModes[options.cert_reqs], nullptr);
  constexpr unsigned char kSessionContext[] = "winnow";  // Without one, a verified client could not resume a session.
  SSL_CTX_set_session_id_context(context, kSessionContext, sizeof kSessionContext);
  return owned;
}

}  // namespace winnow
