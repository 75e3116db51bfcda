from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor
MODE_CREATE: Mode
MODE_EXIST_OK: Mode
MODE_OVERWRITE: Mode

class AlterRequest(_message.Message):
    __slots__ = ["alterations", "table"]
    ALTERATIONS_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    alterations: _containers.RepeatedCompositeFieldContainer[Alteration]
    table: str
    def __init__(self, table: _Optional[str] = ..., alterations: _Optional[_Iterable[_Union[Alteration, _Mapping]]] = ...) -> None: ...

class Alteration(_message.Message):
    __slots__ = ["add", "allow_nulls", "compute", "create_index", "drop", "drop_index", "rename"]
    ADD_FIELD_NUMBER: _ClassVar[int]
    ALLOW_NULLS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_FIELD_NUMBER: _ClassVar[int]
    CREATE_INDEX_FIELD_NUMBER: _ClassVar[int]
    DROP_FIELD_NUMBER: _ClassVar[int]
    DROP_INDEX_FIELD_NUMBER: _ClassVar[int]
    RENAME_FIELD_NUMBER: _ClassVar[int]
    add: bytes
    allow_nulls: str
    compute: ComputedColumn
    create_index: CreateIndex
    drop: str
    drop_index: str
    rename: Rename
    def __init__(self, add: _Optional[bytes] = ..., compute: _Optional[_Union[ComputedColumn, _Mapping]] = ..., rename: _Optional[_Union[Rename, _Mapping]] = ..., drop: _Optional[str] = ..., allow_nulls: _Optional[str] = ..., create_index: _Optional[_Union[CreateIndex, _Mapping]] = ..., drop_index: _Optional[str] = ...) -> None: ...

class At(_message.Message):
    __slots__ = ["fresh", "tag", "version"]
    FRESH_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    fresh: bool
    tag: str
    version: int
    def __init__(self, version: _Optional[int] = ..., tag: _Optional[str] = ..., fresh: bool = ...) -> None: ...

class BTreeIndex(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class BackfillRequest(_message.Message):
    __slots__ = ["column", "rows", "table"]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    column: str
    rows: bytes
    table: str
    def __init__(self, table: _Optional[str] = ..., column: _Optional[str] = ..., rows: _Optional[bytes] = ...) -> None: ...

class BackfillUpdate(_message.Message):
    __slots__ = ["bytes_spilled", "bytes_written", "done", "filled", "received", "skipped"]
    BYTES_SPILLED_FIELD_NUMBER: _ClassVar[int]
    BYTES_WRITTEN_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    FILLED_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    bytes_spilled: int
    bytes_written: int
    done: bool
    filled: int
    received: int
    skipped: int
    def __init__(self, received: _Optional[int] = ..., filled: _Optional[int] = ..., skipped: _Optional[int] = ..., bytes_written: _Optional[int] = ..., bytes_spilled: _Optional[int] = ..., done: bool = ...) -> None: ...

class Blob(_message.Message):
    __slots__ = ["position", "size", "uri"]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    URI_FIELD_NUMBER: _ClassVar[int]
    position: int
    size: int
    uri: str
    def __init__(self, uri: _Optional[str] = ..., position: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class BlobChunk(_message.Message):
    __slots__ = ["bytes"]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    bytes: bytes
    def __init__(self, bytes: _Optional[bytes] = ...) -> None: ...

class ChangeChunk(_message.Message):
    __slots__ = ["arrow", "cursor", "more"]
    ARROW_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    arrow: bytes
    cursor: str
    more: bool
    def __init__(self, arrow: _Optional[bytes] = ..., more: bool = ..., cursor: _Optional[str] = ...) -> None: ...

class ChangesRequest(_message.Message):
    __slots__ = ["after", "columns", "previous", "shard", "shards", "snapshot", "table", "until"]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    after: str
    columns: Columns
    previous: _containers.RepeatedScalarFieldContainer[str]
    shard: int
    shards: int
    snapshot: bool
    table: str
    until: str
    def __init__(self, table: _Optional[str] = ..., after: _Optional[str] = ..., until: _Optional[str] = ..., snapshot: bool = ..., shard: _Optional[int] = ..., shards: _Optional[int] = ..., columns: _Optional[_Union[Columns, _Mapping]] = ..., previous: _Optional[_Iterable[str]] = ...) -> None: ...

class Columns(_message.Message):
    __slots__ = ["names"]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class ComputedColumn(_message.Message):
    __slots__ = ["name", "sql"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SQL_FIELD_NUMBER: _ClassVar[int]
    name: str
    sql: str
    def __init__(self, name: _Optional[str] = ..., sql: _Optional[str] = ...) -> None: ...

class ConfigureRequest(_message.Message):
    __slots__ = ["settings", "table"]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    settings: StreamSettings
    table: str
    def __init__(self, table: _Optional[str] = ..., settings: _Optional[_Union[StreamSettings, _Mapping]] = ...) -> None: ...

class CountRequest(_message.Message):
    __slots__ = ["at", "explain", "filter", "table"]
    AT_FIELD_NUMBER: _ClassVar[int]
    EXPLAIN_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    at: At
    explain: bool
    filter: Filter
    table: str
    def __init__(self, table: _Optional[str] = ..., filter: _Optional[_Union[Filter, _Mapping]] = ..., explain: bool = ..., at: _Optional[_Union[At, _Mapping]] = ...) -> None: ...

class CountResponse(_message.Message):
    __slots__ = ["rows", "steps"]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    rows: int
    steps: _containers.RepeatedCompositeFieldContainer[Step]
    def __init__(self, rows: _Optional[int] = ..., steps: _Optional[_Iterable[_Union[Step, _Mapping]]] = ...) -> None: ...

class CreateIndex(_message.Message):
    __slots__ = ["index", "name", "replace"]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    index: Index
    name: str
    replace: bool
    def __init__(self, index: _Optional[_Union[Index, _Mapping]] = ..., name: _Optional[str] = ..., replace: bool = ...) -> None: ...

class CreateNamespaceRequest(_message.Message):
    __slots__ = ["mode", "namespace", "properties"]
    class PropertiesEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODE_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    PROPERTIES_FIELD_NUMBER: _ClassVar[int]
    mode: Mode
    namespace: str
    properties: _containers.ScalarMap[str, str]
    def __init__(self, namespace: _Optional[str] = ..., mode: _Optional[_Union[Mode, str]] = ..., properties: _Optional[_Mapping[str, str]] = ...) -> None: ...

class CreateTableRequest(_message.Message):
    __slots__ = ["indexes", "key", "mode", "placement", "schema", "sequence", "settings", "shard_by", "shards", "table", "trial"]
    INDEXES_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    SHARD_BY_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    TRIAL_FIELD_NUMBER: _ClassVar[int]
    indexes: _containers.RepeatedCompositeFieldContainer[Index]
    key: _containers.RepeatedScalarFieldContainer[str]
    mode: Mode
    placement: Placement
    schema: bytes
    sequence: str
    settings: StreamSettings
    shard_by: str
    shards: int
    table: str
    trial: bytes
    def __init__(self, table: _Optional[str] = ..., schema: _Optional[bytes] = ..., key: _Optional[_Iterable[str]] = ..., shards: _Optional[int] = ..., indexes: _Optional[_Iterable[_Union[Index, _Mapping]]] = ..., shard_by: _Optional[str] = ..., sequence: _Optional[str] = ..., settings: _Optional[_Union[StreamSettings, _Mapping]] = ..., trial: _Optional[bytes] = ..., mode: _Optional[_Union[Mode, str]] = ..., placement: _Optional[_Union[Placement, _Mapping]] = ...) -> None: ...

class CreateTagRequest(_message.Message):
    __slots__ = ["name", "replace", "table", "version"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    replace: bool
    table: str
    version: int
    def __init__(self, table: _Optional[str] = ..., name: _Optional[str] = ..., version: _Optional[int] = ..., replace: bool = ...) -> None: ...

class CursorsRequest(_message.Message):
    __slots__ = ["table"]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: str
    def __init__(self, table: _Optional[str] = ...) -> None: ...

class CursorsResponse(_message.Message):
    __slots__ = ["earliest", "latest"]
    EARLIEST_FIELD_NUMBER: _ClassVar[int]
    LATEST_FIELD_NUMBER: _ClassVar[int]
    earliest: str
    latest: str
    def __init__(self, earliest: _Optional[str] = ..., latest: _Optional[str] = ...) -> None: ...

class DeleteTagRequest(_message.Message):
    __slots__ = ["name", "table"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    name: str
    table: str
    def __init__(self, table: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class DeleteTagResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class DropNamespaceRequest(_message.Message):
    __slots__ = ["cascade", "namespace"]
    CASCADE_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    cascade: bool
    namespace: str
    def __init__(self, namespace: _Optional[str] = ..., cascade: bool = ...) -> None: ...

class DropNamespaceResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class DropTableRequest(_message.Message):
    __slots__ = ["purge", "table"]
    PURGE_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    purge: bool
    table: str
    def __init__(self, table: _Optional[str] = ..., purge: bool = ...) -> None: ...

class Filter(_message.Message):
    __slots__ = ["parameters", "sql"]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    SQL_FIELD_NUMBER: _ClassVar[int]
    parameters: bytes
    sql: str
    def __init__(self, sql: _Optional[str] = ..., parameters: _Optional[bytes] = ...) -> None: ...

class GetRequest(_message.Message):
    __slots__ = ["at", "columns", "keys", "table"]
    AT_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    at: At
    columns: Columns
    keys: bytes
    table: str
    def __init__(self, table: _Optional[str] = ..., keys: _Optional[bytes] = ..., columns: _Optional[_Union[Columns, _Mapping]] = ..., at: _Optional[_Union[At, _Mapping]] = ...) -> None: ...

class HistoryRequest(_message.Message):
    __slots__ = ["table"]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: str
    def __init__(self, table: _Optional[str] = ...) -> None: ...

class IdentifyRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class Index(_message.Message):
    __slots__ = ["btree", "column", "text", "vector"]
    BTREE_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    VECTOR_FIELD_NUMBER: _ClassVar[int]
    btree: BTreeIndex
    column: str
    text: TextIndex
    vector: VectorIndex
    def __init__(self, column: _Optional[str] = ..., vector: _Optional[_Union[VectorIndex, _Mapping]] = ..., text: _Optional[_Union[TextIndex, _Mapping]] = ..., btree: _Optional[_Union[BTreeIndex, _Mapping]] = ...) -> None: ...

class JobRequest(_message.Message):
    __slots__ = ["table"]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: str
    def __init__(self, table: _Optional[str] = ...) -> None: ...

class JobUpdate(_message.Message):
    __slots__ = ["done", "report", "stage"]
    DONE_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    done: bool
    report: Report
    stage: str
    def __init__(self, stage: _Optional[str] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., done: bool = ...) -> None: ...

class LastAppliedRequest(_message.Message):
    __slots__ = ["producer", "table"]
    PRODUCER_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    producer: str
    table: str
    def __init__(self, table: _Optional[str] = ..., producer: _Optional[str] = ...) -> None: ...

class LastAppliedResponse(_message.Message):
    __slots__ = ["number"]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    number: int
    def __init__(self, number: _Optional[int] = ...) -> None: ...

class ListTablesRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class ListTablesResponse(_message.Message):
    __slots__ = ["tables"]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, tables: _Optional[_Iterable[str]] = ...) -> None: ...

class NamespaceInfo(_message.Message):
    __slots__ = ["namespace", "namespaces", "properties", "tables"]
    class PropertiesEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    PROPERTIES_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    namespaces: _containers.RepeatedScalarFieldContainer[str]
    properties: _containers.ScalarMap[str, str]
    tables: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, namespace: _Optional[str] = ..., properties: _Optional[_Mapping[str, str]] = ..., namespaces: _Optional[_Iterable[str]] = ..., tables: _Optional[_Iterable[str]] = ...) -> None: ...

class NamespaceRequest(_message.Message):
    __slots__ = ["namespace"]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    def __init__(self, namespace: _Optional[str] = ...) -> None: ...

class NodeIdentity(_message.Message):
    __slots__ = ["id"]
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class OpenTableRequest(_message.Message):
    __slots__ = ["key", "repeated_keys", "sequence", "shards", "table"]
    class RepeatedKeys(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    KEY_FIELD_NUMBER: _ClassVar[int]
    REPEATED_KEYS_FIELD_NUMBER: _ClassVar[int]
    REPEATED_KEYS_KEEP_FIRST: OpenTableRequest.RepeatedKeys
    REPEATED_KEYS_KEEP_LAST: OpenTableRequest.RepeatedKeys
    REPEATED_KEYS_REFUSE: OpenTableRequest.RepeatedKeys
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    key: _containers.RepeatedScalarFieldContainer[str]
    repeated_keys: OpenTableRequest.RepeatedKeys
    sequence: str
    shards: int
    table: str
    def __init__(self, table: _Optional[str] = ..., key: _Optional[_Iterable[str]] = ..., repeated_keys: _Optional[_Union[OpenTableRequest.RepeatedKeys, str]] = ..., shards: _Optional[int] = ..., sequence: _Optional[str] = ...) -> None: ...

class OptimizeRequest(_message.Message):
    __slots__ = ["older_than_seconds", "retention_seconds", "table"]
    OLDER_THAN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RETENTION_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    older_than_seconds: float
    retention_seconds: float
    table: str
    def __init__(self, table: _Optional[str] = ..., older_than_seconds: _Optional[float] = ..., retention_seconds: _Optional[float] = ...) -> None: ...

class PeerMessage(_message.Message):
    __slots__ = ["arrow", "error", "head"]
    ARROW_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    arrow: _containers.RepeatedScalarFieldContainer[bytes]
    error: bytes
    head: bytes
    def __init__(self, head: _Optional[bytes] = ..., arrow: _Optional[_Iterable[bytes]] = ..., error: _Optional[bytes] = ...) -> None: ...

class Placement(_message.Message):
    __slots__ = ["location", "properties", "storage_options"]
    class PropertiesEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class StorageOptionsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    LOCATION_FIELD_NUMBER: _ClassVar[int]
    PROPERTIES_FIELD_NUMBER: _ClassVar[int]
    STORAGE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    location: str
    properties: _containers.ScalarMap[str, str]
    storage_options: _containers.ScalarMap[str, str]
    def __init__(self, location: _Optional[str] = ..., storage_options: _Optional[_Mapping[str, str]] = ..., properties: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ReadBlobRequest(_message.Message):
    __slots__ = ["blob", "length", "offset", "table"]
    BLOB_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    blob: Blob
    length: int
    offset: int
    table: str
    def __init__(self, table: _Optional[str] = ..., blob: _Optional[_Union[Blob, _Mapping]] = ..., offset: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class RegisterTableRequest(_message.Message):
    __slots__ = ["adoption", "mode", "placement", "table"]
    ADOPTION_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    adoption: OpenTableRequest
    mode: Mode
    placement: Placement
    table: str
    def __init__(self, table: _Optional[str] = ..., placement: _Optional[_Union[Placement, _Mapping]] = ..., mode: _Optional[_Union[Mode, str]] = ..., adoption: _Optional[_Union[OpenTableRequest, _Mapping]] = ...) -> None: ...

class Rename(_message.Message):
    __slots__ = ["column", "name"]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    column: str
    name: str
    def __init__(self, column: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ["bytes_checked", "bytes_removed", "bytes_written", "losses", "problems", "repairs", "rows_checked", "rows_flushed", "rows_lost", "rows_merged", "rows_rewritten", "set_aside", "versions_removed"]
    BYTES_CHECKED_FIELD_NUMBER: _ClassVar[int]
    BYTES_REMOVED_FIELD_NUMBER: _ClassVar[int]
    BYTES_WRITTEN_FIELD_NUMBER: _ClassVar[int]
    LOSSES_FIELD_NUMBER: _ClassVar[int]
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    REPAIRS_FIELD_NUMBER: _ClassVar[int]
    ROWS_CHECKED_FIELD_NUMBER: _ClassVar[int]
    ROWS_FLUSHED_FIELD_NUMBER: _ClassVar[int]
    ROWS_LOST_FIELD_NUMBER: _ClassVar[int]
    ROWS_MERGED_FIELD_NUMBER: _ClassVar[int]
    ROWS_REWRITTEN_FIELD_NUMBER: _ClassVar[int]
    SET_ASIDE_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_REMOVED_FIELD_NUMBER: _ClassVar[int]
    bytes_checked: int
    bytes_removed: int
    bytes_written: int
    losses: _containers.RepeatedScalarFieldContainer[str]
    problems: _containers.RepeatedScalarFieldContainer[str]
    repairs: _containers.RepeatedScalarFieldContainer[str]
    rows_checked: int
    rows_flushed: int
    rows_lost: int
    rows_merged: int
    rows_rewritten: int
    set_aside: str
    versions_removed: int
    def __init__(self, rows_flushed: _Optional[int] = ..., rows_merged: _Optional[int] = ..., rows_rewritten: _Optional[int] = ..., rows_checked: _Optional[int] = ..., bytes_written: _Optional[int] = ..., bytes_removed: _Optional[int] = ..., bytes_checked: _Optional[int] = ..., versions_removed: _Optional[int] = ..., problems: _Optional[_Iterable[str]] = ..., repairs: _Optional[_Iterable[str]] = ..., losses: _Optional[_Iterable[str]] = ..., rows_lost: _Optional[int] = ..., set_aside: _Optional[str] = ...) -> None: ...

class ReshardRequest(_message.Message):
    __slots__ = ["shard_by", "shards", "table"]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    SHARD_BY_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    shard_by: str
    shards: int
    table: str
    def __init__(self, table: _Optional[str] = ..., shards: _Optional[int] = ..., shard_by: _Optional[str] = ...) -> None: ...

class RestoreRequest(_message.Message):
    __slots__ = ["at", "table"]
    AT_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    at: At
    table: str
    def __init__(self, table: _Optional[str] = ..., at: _Optional[_Union[At, _Mapping]] = ...) -> None: ...

class RestoreResponse(_message.Message):
    __slots__ = ["version"]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: int
    def __init__(self, version: _Optional[int] = ...) -> None: ...

class Round(_message.Message):
    __slots__ = ["name", "number"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    name: str
    number: int
    def __init__(self, name: _Optional[str] = ..., number: _Optional[int] = ...) -> None: ...

class RoutingInfo(_message.Message):
    __slots__ = ["ids", "nodes", "owners", "shard_by"]
    IDS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    OWNERS_FIELD_NUMBER: _ClassVar[int]
    SHARD_BY_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    nodes: _containers.RepeatedScalarFieldContainer[str]
    owners: _containers.RepeatedScalarFieldContainer[str]
    shard_by: str
    def __init__(self, owners: _Optional[_Iterable[str]] = ..., shard_by: _Optional[str] = ..., nodes: _Optional[_Iterable[str]] = ..., ids: _Optional[_Iterable[str]] = ...) -> None: ...

class RowChunk(_message.Message):
    __slots__ = ["arrow", "steps"]
    ARROW_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    arrow: bytes
    steps: _containers.RepeatedCompositeFieldContainer[Step]
    def __init__(self, arrow: _Optional[bytes] = ..., steps: _Optional[_Iterable[_Union[Step, _Mapping]]] = ...) -> None: ...

class ScanRequest(_message.Message):
    __slots__ = ["at", "columns", "explain", "filter", "limit", "table"]
    AT_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    EXPLAIN_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    at: At
    columns: Columns
    explain: bool
    filter: Filter
    limit: int
    table: str
    def __init__(self, table: _Optional[str] = ..., filter: _Optional[_Union[Filter, _Mapping]] = ..., columns: _Optional[_Union[Columns, _Mapping]] = ..., limit: _Optional[int] = ..., explain: bool = ..., at: _Optional[_Union[At, _Mapping]] = ...) -> None: ...

class SearchRequest(_message.Message):
    __slots__ = ["at", "columns", "explain", "filter", "limit", "offset", "table", "text", "vector"]
    AT_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    EXPLAIN_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    VECTOR_FIELD_NUMBER: _ClassVar[int]
    at: At
    columns: Columns
    explain: bool
    filter: Filter
    limit: int
    offset: int
    table: str
    text: TextQuery
    vector: VectorQuery
    def __init__(self, table: _Optional[str] = ..., vector: _Optional[_Union[VectorQuery, _Mapping]] = ..., text: _Optional[_Union[TextQuery, _Mapping]] = ..., filter: _Optional[_Union[Filter, _Mapping]] = ..., columns: _Optional[_Union[Columns, _Mapping]] = ..., limit: _Optional[int] = ..., offset: _Optional[int] = ..., explain: bool = ..., at: _Optional[_Union[At, _Mapping]] = ...) -> None: ...

class ShardStatus(_message.Message):
    __slots__ = ["epoch", "generation_rows", "generations", "id", "memtable_bytes", "memtable_rows", "node", "replayed_rows", "unlinked_rows", "wal_position"]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    GENERATIONS_FIELD_NUMBER: _ClassVar[int]
    GENERATION_ROWS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    MEMTABLE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMTABLE_ROWS_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    REPLAYED_ROWS_FIELD_NUMBER: _ClassVar[int]
    UNLINKED_ROWS_FIELD_NUMBER: _ClassVar[int]
    WAL_POSITION_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    generation_rows: int
    generations: int
    id: str
    memtable_bytes: int
    memtable_rows: int
    node: str
    replayed_rows: int
    unlinked_rows: int
    wal_position: int
    def __init__(self, id: _Optional[str] = ..., epoch: _Optional[int] = ..., wal_position: _Optional[int] = ..., memtable_rows: _Optional[int] = ..., memtable_bytes: _Optional[int] = ..., unlinked_rows: _Optional[int] = ..., generations: _Optional[int] = ..., generation_rows: _Optional[int] = ..., replayed_rows: _Optional[int] = ..., node: _Optional[str] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ["disk", "table"]
    DISK_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    disk: bool
    table: str
    def __init__(self, table: _Optional[str] = ..., disk: bool = ...) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ["memory_cached_bytes", "memory_limit_bytes", "memory_reserved_bytes", "tables", "version"]
    MEMORY_CACHED_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_RESERVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    memory_cached_bytes: int
    memory_limit_bytes: int
    memory_reserved_bytes: int
    tables: _containers.RepeatedCompositeFieldContainer[TableStatus]
    version: str
    def __init__(self, version: _Optional[str] = ..., memory_limit_bytes: _Optional[int] = ..., memory_reserved_bytes: _Optional[int] = ..., memory_cached_bytes: _Optional[int] = ..., tables: _Optional[_Iterable[_Union[TableStatus, _Mapping]]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ["index", "operation", "rows_in", "rows_out", "seconds", "segment"]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    ROWS_IN_FIELD_NUMBER: _ClassVar[int]
    ROWS_OUT_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    index: str
    operation: str
    rows_in: int
    rows_out: int
    seconds: float
    segment: str
    def __init__(self, segment: _Optional[str] = ..., operation: _Optional[str] = ..., index: _Optional[str] = ..., rows_in: _Optional[int] = ..., rows_out: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class StreamSettings(_message.Message):
    __slots__ = ["deleted_keys_seconds", "feed_previous", "feed_seconds", "wal_gap_seconds"]
    DELETED_KEYS_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FEED_PREVIOUS_FIELD_NUMBER: _ClassVar[int]
    FEED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WAL_GAP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    deleted_keys_seconds: float
    feed_previous: Columns
    feed_seconds: float
    wal_gap_seconds: float
    def __init__(self, wal_gap_seconds: _Optional[float] = ..., deleted_keys_seconds: _Optional[float] = ..., feed_seconds: _Optional[float] = ..., feed_previous: _Optional[_Union[Columns, _Mapping]] = ...) -> None: ...

class TableEntry(_message.Message):
    __slots__ = ["external", "location", "properties", "storage_options", "table"]
    class PropertiesEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class StorageOptionsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    EXTERNAL_FIELD_NUMBER: _ClassVar[int]
    LOCATION_FIELD_NUMBER: _ClassVar[int]
    PROPERTIES_FIELD_NUMBER: _ClassVar[int]
    STORAGE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    external: bool
    location: str
    properties: _containers.ScalarMap[str, str]
    storage_options: _containers.ScalarMap[str, str]
    table: str
    def __init__(self, table: _Optional[str] = ..., location: _Optional[str] = ..., external: bool = ..., storage_options: _Optional[_Mapping[str, str]] = ..., properties: _Optional[_Mapping[str, str]] = ...) -> None: ...

class TableInfo(_message.Message):
    __slots__ = ["index_names", "indexes", "is_new", "key", "schema", "sequence", "settings", "shard_by", "shards", "table"]
    INDEXES_FIELD_NUMBER: _ClassVar[int]
    INDEX_NAMES_FIELD_NUMBER: _ClassVar[int]
    IS_NEW_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    SHARD_BY_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    index_names: _containers.RepeatedScalarFieldContainer[str]
    indexes: _containers.RepeatedCompositeFieldContainer[Index]
    is_new: bool
    key: _containers.RepeatedScalarFieldContainer[str]
    schema: bytes
    sequence: str
    settings: StreamSettings
    shard_by: str
    shards: int
    table: str
    def __init__(self, table: _Optional[str] = ..., schema: _Optional[bytes] = ..., key: _Optional[_Iterable[str]] = ..., shards: _Optional[int] = ..., indexes: _Optional[_Iterable[_Union[Index, _Mapping]]] = ..., shard_by: _Optional[str] = ..., sequence: _Optional[str] = ..., settings: _Optional[_Union[StreamSettings, _Mapping]] = ..., index_names: _Optional[_Iterable[str]] = ..., is_new: bool = ...) -> None: ...

class TableRequest(_message.Message):
    __slots__ = ["table"]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: str
    def __init__(self, table: _Optional[str] = ...) -> None: ...

class TableStatus(_message.Message):
    __slots__ = ["base_fragments", "base_rows", "base_version", "disk_bytes", "error", "ingest_rows_per_second", "merge_lag_seconds", "replica_lag_seconds", "rows", "shards", "table"]
    class DiskBytesEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    BASE_FRAGMENTS_FIELD_NUMBER: _ClassVar[int]
    BASE_ROWS_FIELD_NUMBER: _ClassVar[int]
    BASE_VERSION_FIELD_NUMBER: _ClassVar[int]
    DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    INGEST_ROWS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    MERGE_LAG_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REPLICA_LAG_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    base_fragments: int
    base_rows: int
    base_version: int
    disk_bytes: _containers.ScalarMap[str, int]
    error: str
    ingest_rows_per_second: float
    merge_lag_seconds: float
    replica_lag_seconds: float
    rows: int
    shards: _containers.RepeatedCompositeFieldContainer[ShardStatus]
    table: str
    def __init__(self, table: _Optional[str] = ..., rows: _Optional[int] = ..., shards: _Optional[_Iterable[_Union[ShardStatus, _Mapping]]] = ..., base_version: _Optional[int] = ..., base_rows: _Optional[int] = ..., base_fragments: _Optional[int] = ..., disk_bytes: _Optional[_Mapping[str, int]] = ..., error: _Optional[str] = ..., ingest_rows_per_second: _Optional[float] = ..., merge_lag_seconds: _Optional[float] = ..., replica_lag_seconds: _Optional[float] = ...) -> None: ...

class Tag(_message.Message):
    __slots__ = ["name", "version"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ...) -> None: ...

class Tags(_message.Message):
    __slots__ = ["tags"]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    tags: _containers.RepeatedCompositeFieldContainer[Tag]
    def __init__(self, tags: _Optional[_Iterable[_Union[Tag, _Mapping]]] = ...) -> None: ...

class TextIndex(_message.Message):
    __slots__ = ["ascii_folding", "base_tokenizer", "custom_stop_words", "language", "lower_case", "max_ngram_length", "max_token_length", "min_ngram_length", "prefix_only", "remove_stop_words", "stem", "with_position"]
    ASCII_FOLDING_FIELD_NUMBER: _ClassVar[int]
    BASE_TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_STOP_WORDS_FIELD_NUMBER: _ClassVar[int]
    LANGUAGE_FIELD_NUMBER: _ClassVar[int]
    LOWER_CASE_FIELD_NUMBER: _ClassVar[int]
    MAX_NGRAM_LENGTH_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKEN_LENGTH_FIELD_NUMBER: _ClassVar[int]
    MIN_NGRAM_LENGTH_FIELD_NUMBER: _ClassVar[int]
    PREFIX_ONLY_FIELD_NUMBER: _ClassVar[int]
    REMOVE_STOP_WORDS_FIELD_NUMBER: _ClassVar[int]
    STEM_FIELD_NUMBER: _ClassVar[int]
    WITH_POSITION_FIELD_NUMBER: _ClassVar[int]
    ascii_folding: bool
    base_tokenizer: str
    custom_stop_words: _containers.RepeatedScalarFieldContainer[str]
    language: str
    lower_case: bool
    max_ngram_length: int
    max_token_length: int
    min_ngram_length: int
    prefix_only: bool
    remove_stop_words: bool
    stem: bool
    with_position: bool
    def __init__(self, base_tokenizer: _Optional[str] = ..., language: _Optional[str] = ..., with_position: bool = ..., max_token_length: _Optional[int] = ..., lower_case: bool = ..., stem: bool = ..., remove_stop_words: bool = ..., custom_stop_words: _Optional[_Iterable[str]] = ..., ascii_folding: bool = ..., min_ngram_length: _Optional[int] = ..., max_ngram_length: _Optional[int] = ..., prefix_only: bool = ...) -> None: ...

class TextQuery(_message.Message):
    __slots__ = ["all_words", "columns", "query"]
    ALL_WORDS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    QUERY_FIELD_NUMBER: _ClassVar[int]
    all_words: bool
    columns: _containers.RepeatedScalarFieldContainer[str]
    query: str
    def __init__(self, query: _Optional[str] = ..., columns: _Optional[_Iterable[str]] = ..., all_words: bool = ...) -> None: ...

class UploadBlobRequest(_message.Message):
    __slots__ = ["bytes", "last", "size", "table"]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    bytes: bytes
    last: bool
    size: int
    table: str
    def __init__(self, table: _Optional[str] = ..., bytes: _Optional[bytes] = ..., last: bool = ..., size: _Optional[int] = ...) -> None: ...

class UploadBlobUpdate(_message.Message):
    __slots__ = ["blob", "received"]
    BLOB_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    blob: Blob
    received: int
    def __init__(self, received: _Optional[int] = ..., blob: _Optional[_Union[Blob, _Mapping]] = ...) -> None: ...

class VectorIndex(_message.Message):
    __slots__ = ["metric"]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    metric: str
    def __init__(self, metric: _Optional[str] = ...) -> None: ...

class VectorQuery(_message.Message):
    __slots__ = ["column", "ef", "exact", "max_distance", "metric", "min_distance", "values"]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    EF_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    MAX_DISTANCE_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    MIN_DISTANCE_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    column: str
    ef: int
    exact: bool
    max_distance: float
    metric: str
    min_distance: float
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, values: _Optional[_Iterable[float]] = ..., column: _Optional[str] = ..., ef: _Optional[int] = ..., exact: bool = ..., min_distance: _Optional[float] = ..., max_distance: _Optional[float] = ..., metric: _Optional[str] = ...) -> None: ...

class Version(_message.Message):
    __slots__ = ["unix_micros", "version"]
    UNIX_MICROS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    unix_micros: int
    version: int
    def __init__(self, version: _Optional[int] = ..., unix_micros: _Optional[int] = ...) -> None: ...

class Versions(_message.Message):
    __slots__ = ["versions"]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    versions: _containers.RepeatedCompositeFieldContainer[Version]
    def __init__(self, versions: _Optional[_Iterable[_Union[Version, _Mapping]]] = ...) -> None: ...

class WriteAck(_message.Message):
    __slots__ = ["applied", "deleted", "duplicates", "keys", "number", "rows", "skipped"]
    APPLIED_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    DUPLICATES_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    applied: int
    deleted: int
    duplicates: int
    keys: bytes
    number: int
    rows: int
    skipped: int
    def __init__(self, number: _Optional[int] = ..., rows: _Optional[int] = ..., applied: _Optional[int] = ..., skipped: _Optional[int] = ..., duplicates: _Optional[int] = ..., deleted: _Optional[int] = ..., keys: _Optional[bytes] = ...) -> None: ...

class WriteRequest(_message.Message):
    __slots__ = ["anonymous", "delete", "delete_where", "hashed_64_bits", "if_absent", "more", "number", "part", "patch", "producer", "replace", "return_keys", "round", "shard_by", "shard_count", "shards", "skip_unchanged", "table", "upsert"]
    ANONYMOUS_FIELD_NUMBER: _ClassVar[int]
    DELETE_FIELD_NUMBER: _ClassVar[int]
    DELETE_WHERE_FIELD_NUMBER: _ClassVar[int]
    HASHED_64_BITS_FIELD_NUMBER: _ClassVar[int]
    IF_ABSENT_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    PATCH_FIELD_NUMBER: _ClassVar[int]
    PRODUCER_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    RETURN_KEYS_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    SHARD_BY_FIELD_NUMBER: _ClassVar[int]
    SHARD_COUNT_FIELD_NUMBER: _ClassVar[int]
    SKIP_UNCHANGED_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    UPSERT_FIELD_NUMBER: _ClassVar[int]
    anonymous: bool
    delete: bytes
    delete_where: Filter
    hashed_64_bits: bool
    if_absent: bool
    more: bool
    number: int
    part: int
    patch: bytes
    producer: str
    replace: Filter
    return_keys: bool
    round: Round
    shard_by: str
    shard_count: int
    shards: _containers.RepeatedScalarFieldContainer[int]
    skip_unchanged: str
    table: str
    upsert: bytes
    def __init__(self, table: _Optional[str] = ..., producer: _Optional[str] = ..., number: _Optional[int] = ..., part: _Optional[int] = ..., more: bool = ..., anonymous: bool = ..., round: _Optional[_Union[Round, _Mapping]] = ..., upsert: _Optional[bytes] = ..., delete: _Optional[bytes] = ..., patch: _Optional[bytes] = ..., delete_where: _Optional[_Union[Filter, _Mapping]] = ..., if_absent: bool = ..., skip_unchanged: _Optional[str] = ..., replace: _Optional[_Union[Filter, _Mapping]] = ..., return_keys: bool = ..., shards: _Optional[_Iterable[int]] = ..., shard_count: _Optional[int] = ..., shard_by: _Optional[str] = ..., hashed_64_bits: bool = ...) -> None: ...

class Mode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
