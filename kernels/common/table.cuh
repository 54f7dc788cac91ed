// Defines a unit's kernels from table.def. The unit first defines the macro for its kind of row.
#ifndef FORWARD
#define FORWARD(...)
#endif
#ifndef BACKWARD
#define BACKWARD(...)
#endif
#ifndef FORWARD_STREAM
#define FORWARD_STREAM(...)
#endif
#ifndef BACKWARD_STREAM
#define BACKWARD_STREAM(...)
#endif
#ifndef FORWARD_PLANAR
#define FORWARD_PLANAR(...)
#endif
#ifndef BACKWARD_PLANAR
#define BACKWARD_PLANAR(...)
#endif
#include "../table.def"
