from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class JoinRequest(_message.Message):
    __slots__ = ("address", "model", "engine", "device", "pid", "instance")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    address: str
    model: ModelFiles
    engine: str
    device: str
    pid: int
    instance: str
    def __init__(self, address: _Optional[str] = ..., model: _Optional[_Union[ModelFiles, _Mapping]] = ..., engine: _Optional[str] = ..., device: _Optional[str] = ..., pid: _Optional[int] = ..., instance: _Optional[str] = ...) -> None: ...

class ModelFiles(_message.Message):
    __slots__ = ("config", "weight_digests", "quant_config")
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    QUANT_CONFIG_FIELD_NUMBER: _ClassVar[int]
    config: bytes
    weight_digests: _containers.RepeatedScalarFieldContainer[str]
    quant_config: bytes
    def __init__(self, config: _Optional[bytes] = ..., weight_digests: _Optional[_Iterable[str]] = ..., quant_config: _Optional[bytes] = ...) -> None: ...

class JoinReply(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class LocateReply(_message.Message):
    __slots__ = ("address",)
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    address: str
    def __init__(self, address: _Optional[str] = ...) -> None: ...

class SpanRequest(_message.Message):
    __slots__ = ("token_ids", "cache_salt", "request_id", "transport")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    cache_salt: str
    request_id: int
    transport: str
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., cache_salt: _Optional[str] = ..., request_id: _Optional[int] = ..., transport: _Optional[str] = ...) -> None: ...

class ExportRequest(_message.Message):
    __slots__ = ("prompt", "read", "release")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    prompt: SpanRequest
    read: Read
    release: int
    def __init__(self, prompt: _Optional[_Union[SpanRequest, _Mapping]] = ..., read: _Optional[_Union[Read, _Mapping]] = ..., release: _Optional[int] = ...) -> None: ...

class ExportReply(_message.Message):
    __slots__ = ("manifest", "data", "staged", "released")
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    STAGED_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    manifest: Manifest
    data: bytes
    staged: int
    released: int
    def __init__(self, manifest: _Optional[_Union[Manifest, _Mapping]] = ..., data: _Optional[bytes] = ..., staged: _Optional[int] = ..., released: _Optional[int] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("entries", "memory", "compute_seconds", "cached_tokens", "instance")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[Entry]
    memory: Memory
    compute_seconds: float
    cached_tokens: int
    instance: str
    def __init__(self, entries: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ..., memory: _Optional[_Union[Memory, _Mapping]] = ..., compute_seconds: _Optional[float] = ..., cached_tokens: _Optional[int] = ..., instance: _Optional[str] = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("layer", "name", "axes", "shape", "dtype", "first_row")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    layer: int
    name: str
    axes: _containers.RepeatedScalarFieldContainer[str]
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    first_row: int
    def __init__(self, layer: _Optional[int] = ..., name: _Optional[str] = ..., axes: _Optional[_Iterable[str]] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ..., first_row: _Optional[int] = ...) -> None: ...

class Read(_message.Message):
    __slots__ = ("slices",)
    SLICES_FIELD_NUMBER: _ClassVar[int]
    slices: _containers.RepeatedCompositeFieldContainer[Slice]
    def __init__(self, slices: _Optional[_Iterable[_Union[Slice, _Mapping]]] = ...) -> None: ...

class Slice(_message.Message):
    __slots__ = ("entry", "start", "stop")
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    entry: int
    start: int
    stop: int
    def __init__(self, entry: _Optional[int] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ...) -> None: ...

class Memory(_message.Message):
    __slots__ = ("agent", "metadata", "address", "size", "gpu", "machine", "ports")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    PORTS_FIELD_NUMBER: _ClassVar[int]
    agent: str
    metadata: bytes
    address: int
    size: int
    gpu: int
    machine: str
    ports: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, agent: _Optional[str] = ..., metadata: _Optional[bytes] = ..., address: _Optional[int] = ..., size: _Optional[int] = ..., gpu: _Optional[int] = ..., machine: _Optional[str] = ..., ports: _Optional[_Iterable[int]] = ...) -> None: ...

class LoadRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Load(_message.Message):
    __slots__ = ("running", "waiting", "computed_tokens", "tokens_per_second")
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    running: int
    waiting: _containers.RepeatedScalarFieldContainer[int]
    computed_tokens: int
    tokens_per_second: float
    def __init__(self, running: _Optional[int] = ..., waiting: _Optional[_Iterable[int]] = ..., computed_tokens: _Optional[int] = ..., tokens_per_second: _Optional[float] = ...) -> None: ...
