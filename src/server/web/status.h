#pragma once

#include "server/generation/served_model.h"
#include "server/http/server.h"

namespace winnow {

// GET /status, from which the page draws its live view.
HttpResponse DescribeStatus(ServedModel& model);

}  // namespace winnow
