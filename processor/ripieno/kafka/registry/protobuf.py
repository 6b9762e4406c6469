"""Dynamic Protobuf decoding from schema text, without generated classes."""

import errno
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from ripieno_common.errors import quote_value

_ROOT_FILE_NAME = "ripieno-schema.proto"
_BUILT_IN_IMPORTS = {
    "google.protobuf": "any api descriptor duration empty field_mask source_context struct timestamp "
    "type wrappers",
    "google.type": "calendar_period color date datetime dayofweek decimal expr fraction interval latlng "
    "money month phone_number postal_address quaternion timeofday",
}
"""Files, by package, that a schema may import without a schema reference, as in Confluent's registry."""
_CONFLUENT_PACKAGE = "confluent_kafka.schema_registry.confluent"


def create_decoder(schema_text: str, imports: dict[str, str]) -> Callable[[bytes], Any]:
    """Compile `schema_text`, and return a function that decodes a payload into JSON-compatible values.

    `imports` maps the file name of each referenced schema to its text.
    """
    pool = descriptor_pool.DescriptorPool()
    files = _compile_schemas(imports | {_ROOT_FILE_NAME: schema_text}).file
    for file in files:
        pool.Add(file)

    @cache
    def get_message_class(path: tuple[int, ...]) -> Any:
        proto: Any = files[-1].message_type[path[0]]
        descriptor = pool.FindFileByName(_ROOT_FILE_NAME).message_types_by_name[proto.name]
        for index in path[1:]:
            proto = [nested for nested in proto.nested_type if not nested.options.map_entry][index]
            descriptor = descriptor.nested_types_by_name[proto.name]
        return message_factory.GetMessageClass(descriptor)

    def decode_message(data: bytes) -> Any:
        """Decode `data`: a count, that many message indexes (the type's path), then the message."""
        stream = iter(data)
        message_indexes = tuple(_read_varint(stream) for _ in range(_read_varint(stream)))
        message_class = get_message_class(message_indexes or (0,))
        value = json_format.MessageToDict(
            message_class.FromString(bytes(stream)), preserving_proto_field_name=True, descriptor_pool=pool
        )
        return _fill_defaults(value, message_class.DESCRIPTOR)

    return decode_message


def _fill_defaults(value: Any, descriptor: Descriptor) -> Any:
    """Return `value` with its omitted enum and bool fields set to their defaults, recursively.

    Protobuf omits fields that have their zero value. For an enum or a bool that value is meaningful, such as
    the event type VIEW. A numeric 0 is more often an unset id or timestamp, so it stays missing.
    """
    if type(value) is list:
        return [_fill_defaults(element, descriptor) for element in value]
    if type(value) is dict and not descriptor.full_name.startswith("google.protobuf."):
        for field in descriptor.fields:
            if field.name in value:
                if field.message_type and not field.message_type.GetOptions().map_entry:
                    value[field.name] = _fill_defaults(value[field.name], field.message_type)
            elif not (field.has_presence or field.is_repeated):
                if field.enum_type:
                    value[field.name] = field.enum_type.values[0].name
                elif field.type == FieldDescriptor.TYPE_BOOL:
                    value[field.name] = False
    return value


def _read_varint(stream: Iterator[int]) -> int:
    """Read a non-negative zigzag-encoded varint from `stream`, or raise `ValueError`."""
    number = 0
    for shift in range(0, 35, 7):
        number |= ((byte := next(stream)) & 0x7F) << shift
        if byte < 0x80 and not number & 1:
            return number >> 1
    raise ValueError("invalid message index: expected a non-negative zigzag varint of at most 5 bytes")


def _compile_schemas(sources: dict[str, str]) -> descriptor_pb2.FileDescriptorSet:
    """Compile `sources` (schema text by file name) with protoc.

    The returned descriptors are in dependency order, with `_ROOT_FILE_NAME` last.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        source_directory = Path(temporary_directory).resolve() / "sources"
        for name, text in sources.items():
            if not (path := (source_directory / name).resolve()).is_relative_to(source_directory):
                raise ValueError(f"import {quote_value(name)} resolves outside the source directory")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        Path(temporary_directory, "built-in").write_bytes(_load_built_in_descriptors())
        options = [
            "-Isources",
            "--descriptor_set_in=built-in",
            "--descriptor_set_out=out",
            "--include_imports",
        ]
        # Use a subprocess: protoc's C++ Protobuf runtime conflicts with any other in the same process.
        command = [sys.executable, "-P", "-m", "grpc_tools.protoc", *options, _ROOT_FILE_NAME]
        result = subprocess.run(command, cwd=temporary_directory, capture_output=True)
        if result.returncode < 0:  # Termination by a signal does not imply an invalid schema.
            raise ChildProcessError(errno.EINTR, f"protoc was killed by signal {-result.returncode}")
        result.check_returncode()
        return descriptor_pb2.FileDescriptorSet.FromString(Path(temporary_directory, "out").read_bytes())


@cache
def _load_built_in_descriptors() -> bytes:
    """Return a serialized `FileDescriptorSet` of `_BUILT_IN_IMPORTS` and Confluent's own types."""
    modules = [f"{package}.{name}" for package, names in _BUILT_IN_IMPORTS.items() for name in names.split()]
    files = descriptor_pb2.FileDescriptorSet()
    for module in (*modules, f"{_CONFLUENT_PACKAGE}.meta", f"{_CONFLUENT_PACKAGE}.type.decimal"):
        files.file.add().MergeFromString(import_module(f"{module}_pb2").DESCRIPTOR.serialized_pb)
    return files.SerializeToString()
