#pragma once

#include <functional>
#include <string>
#include <vector>

#include "server/fields.h"
#include "server/metrics.h"
#include "server/request_log.h"
#include "server/served_model.h"

// OpenAI's /v1/embeddings; see docs/embeddings.md.
namespace pd::server {

struct EmbeddingRequest {
  std::vector<std::vector<Token>> texts;
  int dimensions = 0;
  bool base64 = false;
};

// Throws Error for a request that cannot be honoured.
EmbeddingRequest read_embedding_request(const Field& body, const ServedModel& model);

// The reply's body. `abandoned` is polled, and ends the work.
std::string embed(const EmbeddingRequest& request, const ServedModel& model, Metrics& metrics,
                  LogEntry& log, const std::function<bool()>& abandoned);

}  // namespace pd::server
