#pragma once

#include <exception>
#include <string>

#include "base/error.h"
#include "base/json.h"
#include "server/http.h"

namespace pd::server {

// A refusal, with the status and the fields of OpenAI's error object.
class ApiError : public Error {
 public:
  ApiError(int http_status, const std::string& message, std::string field = "",
           std::string error_code = "")
      : Error(message), status(http_status), param(std::move(field)), code(std::move(error_code)) {}

  int status;
  std::string param;
  std::string code;
};

// What the client is told of a failure before any work began: any Error is then the request's
// fault, and the text of other exceptions is not the client's business.
ApiError refusal_for(const std::exception& error);

// Bytes that are not UTF-8 become U+FFFD.
std::string json_text(const OrderedJson& value);
HttpResponse json_response(const OrderedJson& value);

OrderedJson error_json(const ApiError& error);
HttpResponse error_response(const ApiError& error);

// Letters and digits that cannot be guessed.
std::string random_id(int length);

}  // namespace pd::server
