"""The kinds of container, and all that sets them apart below their classes. The name of each is stored."""

from typing import NamedTuple

from shmstage import _core


class Kind(NamedTuple):
    name: str
    has_keys: bool = False  # elements are stored by key, and not in order of arrival
    holds_objects: bool = False  # an element is a pickle and its arrays
    needs_dtypes: bool = True
    allows_free_dimensions: bool = True
    features: int = 0  # of the format, which its segments must have
    may_drop: bool = False  # it takes on_full="drop_oldest"
    insert: str = "put"  # the name of its method that inserts one element
    read: str = "get"  # and of that by which it is read
    is_a_store: bool = False  # it is the inside of the class of that name, and not a container for programs to attach
    is_listed: bool = True  # if not, it is a part of another container
    to_use_less: str = "Lower capacity or memory_limit"  # for errors

    @property
    def is_broadcast(self) -> bool:
        return bool(self.features & _core.FEATURE_BROADCAST)

    @property
    def features_when_new(self) -> int:
        """The features of every new segment of this kind. Stored ones may lack all but `features`."""
        own = self.features if self.features or self.has_keys else _core.FEATURE_FAST_PATH
        return _core.FEATURE_MARKS | own | _core.FEATURE_DEPTH * self.is_broadcast

    def allows(self, features: int) -> bool:
        chosen = _core.FEATURE_UNTIL_EMPTY | _core.FEATURE_DROPS_OLDEST * self.may_drop
        return features & self.features == self.features and not features & ~(self.features_when_new | chosen)


STAGING_AREA = Kind("StagingArea", needs_dtypes=False, may_drop=True)
FIFO_QUEUE = Kind("FIFOQueue", allows_free_dimensions=False, may_drop=True, insert="enqueue", read="dequeue")
PADDING_FIFO_QUEUE = Kind("PaddingFIFOQueue", may_drop=True, insert="enqueue", read="dequeue")
MAP = Kind("MapStagingArea", has_keys=True)
QUEUE = Kind("Queue", holds_objects=True, needs_dtypes=False, may_drop=True)
ARRAY_MAP = Kind("ArrayMap", has_keys=True, needs_dtypes=False, features=_core.FEATURE_WHOLE_KEYS)
BROADCAST = Kind("Broadcast", needs_dtypes=False, features=_core.FEATURE_BROADCAST, read="subscribe")
OBJECT_BROADCAST = BROADCAST._replace(name="Broadcast(object)", holds_objects=True)
SHARED_ARRAY = Kind("SharedArray", features=_core.FEATURE_ARRAY, to_use_less="Make it smaller, leave out shared_name")
SHARED_LIST = Kind("SharedList", needs_dtypes=False, is_a_store=True, to_use_less="Store less, leave out shared_name")
CACHE = ARRAY_MAP._replace(name="CachedDataset", is_a_store=True, to_use_less="Leave out shared_name")
JOINABLE_QUEUE = QUEUE._replace(name="JoinableQueue", may_drop=False)
SERVICE = ARRAY_MAP._replace(name="Service")
REPLIES = Kind("ServiceReplies", needs_dtypes=False, is_listed=False, to_use_less="Read and drop replies sooner")

BY_NAME = {kind.name: kind for kind in list(globals().values()) if isinstance(kind, Kind)}
