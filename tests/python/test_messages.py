"""The generated Python messages are those of `proto/`."""

import ast
import os
import subprocess
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from pennon.v1 import pennon_pb2

PROTO = Path(__file__).parents[2] / "proto"


def test_generated_code_is_in_step_with_the_proto(tmp_path):
    protoc = os.environ.get("PROTOC", "protoc")
    subprocess.run([protoc, f"-I{PROTO}", f"-o{tmp_path / 'set'}", "pennon/v1/pennon.proto"], check=True)
    (expected,) = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for message in expected.message_type:
        for field in [*message.field, *(field for nested in message.nested_type for field in nested.field)]:
            field.ClearField("json_name")
    generated = FileDescriptorProto.FromString(pennon_pb2.DESCRIPTOR.serialized_pb)
    assert generated == expected, "generate the messages again, as docs/python.md says"


def test_type_stubs_have_every_field():
    stubs = ast.parse(Path(pennon_pb2.__file__).with_suffix(".pyi").read_text())
    declared = {
        (message.name, member.target.id)
        for message in stubs.body
        if isinstance(message, ast.ClassDef)
        for member in message.body
        if isinstance(member, ast.AnnAssign) and member.target.id.islower()
    }
    messages = pennon_pb2.DESCRIPTOR.message_types_by_name.values()
    assert declared == {(message.name, field.name) for message in messages for field in message.fields}
