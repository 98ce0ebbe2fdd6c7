#include "checkpoint/hub/remote.h"

#include <algorithm>
#include <charconv>
#include <system_error>
#include <utility>

#include "checkpoint/hub/names.h"

namespace winnow::hub {
namespace {

// A large file is described by the headers of the redirect to its storage.
RemoteFile Describe(const Reply& reply, const std::string& name) {
  const auto linked_or = [&](const std::string& linked, const std::string& own) {
    return reply.Header(reply.headers.contains(linked) ? linked : own);
  };
  RemoteFile file{.name = name, .commit = reply.Header("x-repo-commit"), .etag = linked_or("x-linked-etag", "etag")};
  if (file.etag.starts_with("W/")) file.etag.erase(0, 2);
  std::erase(file.etag, '"');
  const std::string size = linked_or("x-linked-size", "content-length");
  const bool has_size = std::from_chars(size.data(), size.data() + size.size(), file.size).ec == std::errc();
  if (!IsCommit(file.commit) || !IsPlainName(file.etag) || !has_size) {
    throw Error("the reply for {} lacks a valid commit, ETag or size; check HF_ENDPOINT and any proxy", name);
  }
  return file;
}

}  // namespace

Remote::Remote(const Settings& settings, std::string id, std::stop_token stop)
    : http_(settings, std::move(stop)), id_(std::move(id)), has_token_(!settings.token.empty()) {}

Lookup Remote::Find(const std::string& revision, const std::string& name) {
  const Reply reply = http_.Head(Path(revision, name));
  if (reply.status < 400) {
    RemoteFile file = Describe(reply, name);
    if (IsCommit(revision)) file.commit = revision;  // The files of a snapshot stay together, whatever a mirror says.
    return {.file = std::move(file)};
  }
  const std::string code = reply.Header("x-error-code");
  if (reply.status == 404 && (code == "EntryNotFound" || code.empty())) return {.surely_absent = !code.empty()};
  throw Refusal(reply, revision);
}

RemoteFile Remote::Require(const std::string& revision, const std::string& name) {
  std::optional<RemoteFile> file = Find(revision, name).file;
  if (!file) throw Error("the hub has no {} for it at revision {}", name, revision);
  return *std::move(file);
}

void Remote::Read(const RemoteFile& file, size_t offset, const HttpClient::Sink& sink) {
  constexpr size_t kMaxReplyBytes = size_t{16} << 30;  // The hub's storage refuses to send over 50 GB at once.
  const ByteRange range{offset, std::min(file.size, offset + kMaxReplyBytes)};
  const bool is_whole = range.end - range.begin == file.size;
  const Reply reply = http_.Get(Path(file.commit, file.name), is_whole ? std::nullopt : std::optional(range), sink);
  if (reply.status != 200 && reply.status != 206) throw Refusal(reply, file.commit);
}

std::string Remote::Path(const std::string& revision, const std::string& name) const {
  return fmt::format("/{}/resolve/{}/{}", id_, EscapeUrl(revision), EscapeUrl(name, "/"));
}

Error Remote::Refusal(const Reply& reply, const std::string& revision) const {
  const std::string code = reply.Header("x-error-code");
  const char* advice = has_token_ ? "check that your token is valid and may read it"
                                  : "give a token that may read it, in HF_TOKEN or with `hf auth login`";
  if (code == "RevisionNotFound") return Error("it has no revision '{}'", revision);
  if (code == "GatedRepo") return Error("it is gated: ask for access on its page on the hub, and {}", advice);
  if (code == "RepoNotFound" || reply.status == 401) {
    return Error("the hub shows no such model. If it is private, {}", advice);
  }
  return Error("the hub answered HTTP {}", reply.status);
}

}  // namespace winnow::hub
