"""The adapter to TorchRL: transforms, buffers, and all that is patched in TorchRL."""

from lazyclip._runtime.imports import require

require("tensordict")
require("torchrl")
