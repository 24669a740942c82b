#pragma once

namespace tbb::info {

inline int default_concurrency() { return 2; }

}  // namespace tbb::info
