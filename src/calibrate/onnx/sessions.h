// Sessions whose results can be compared: random operators draw the same numbers in each, as long
// as each is given the same samples in the same order.
#pragma once

#include "models/onnx/graph.h"
#include "runtimes/onnx_session.h"

namespace bitlathe::onnx {

Session seeded_session(const Model& model, const Context& context);
/// `loaded` runs the same model, and serves if that has nothing random.
Session seeded_session(const Model& model, const Session& loaded, const Context& context);

/// The model as its file has it, as far as the runtime can load that.
Session open_original(const Model& model, const Context& context);

}  // namespace bitlathe::onnx
