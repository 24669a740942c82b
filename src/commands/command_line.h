// The command that gives the same result as a call, for a model card. Options that change no
// result, such as the limit on memory, are left out.
#pragma once

#include "bitlathe/commands.h"
#include "report/page/card.h"

namespace bitlathe {

CommandLine command_line(const QuantizeFileOptions& options);
CommandLine command_line(const CompareFilesOptions& options);

}  // namespace bitlathe
