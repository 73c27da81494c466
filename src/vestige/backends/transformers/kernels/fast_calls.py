"""Forward calls on one stock cache, with the fused kernels and with flash attention."""

import threading
from collections.abc import Sequence
from weakref import WeakValueDictionary

from torch import Tensor

from vestige.backends.transformers.kernels.flash import flash_prefill
from vestige.backends.transformers.kernels.fusion import Fusion, InPlace
from vestige.backends.transformers.model.cache import Cache, tensors_of
from vestige.backends.transformers.model.loaded import LoadedModel
from vestige.backends.transformers.model.sdpa import without_cudnn_attention

# The kernels are put in place on the model itself, which contexts in several threads may share.
_in_use = threading.Lock()
_fusions: WeakValueDictionary[object, Fusion] = WeakValueDictionary()


class FastCalls:
    """Stands in for `LoadedModel.feed`."""

    def __init__(self, loaded: LoadedModel) -> None:
        key = (id(loaded.model), loaded.device, loaded.dtype)
        with _in_use:
            if (fusion := _fusions.get(key)) is None:
                fusion = Fusion(loaded)
                fusion.find()
                _fusions[key] = fusion
        self._loaded, self._fusion = loaded, fusion

    def feed(self, ids: Sequence[int], start: int, cache: Cache, *, every: bool = False) -> Tensor:
        with (
            _in_use,
            without_cudnn_attention(),
            self._fusion.active(InPlace(tensors_of(cache))),
            flash_prefill(self._loaded, len(ids)),
        ):
            return self._loaded.feed(ids, start, cache, every=every)
