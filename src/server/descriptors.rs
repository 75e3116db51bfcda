//! What the gate needs to know of the gRPC calls, read from their descriptors.

use std::collections::HashMap;
use std::sync::LazyLock;

use prost::Message;
use prost_types::field_descriptor_proto::Type;
use prost_types::{DescriptorProto, FileDescriptorSet};
use tonic_reflection::pb::{v1, v1alpha};

pub(super) struct Rpc {
    pub name: String,
    pub takes_stream: bool,
    /// Whether it must reach a node that has the table that it names.
    pub is_routed: bool,
    request: String,
}

/// The type of each field that is itself a message, by its number.
pub(super) struct MessageType(HashMap<u64, String>);

#[derive(Default)]
struct Descriptors {
    /// By path.
    rpcs: HashMap<String, Rpc>,
    /// By full name, which starts with a dot.
    messages: HashMap<String, MessageType>,
}

static DESCRIPTORS: LazyLock<Descriptors> = LazyLock::new(|| {
    let mut all = Descriptors::default();
    let health = tonic_health::pb::FILE_DESCRIPTOR_SET;
    for set in [pennon_client::proto::DESCRIPTORS, health, v1::FILE_DESCRIPTOR_SET, v1alpha::FILE_DESCRIPTOR_SET] {
        for file in FileDescriptorSet::decode(set).expect("protoc wrote it").file {
            all.add_messages(&format!(".{}", file.package()), &file.message_type);
            for service in &file.service {
                for method in &service.method {
                    let (name, request) = (method.name().to_owned(), method.input_type().to_owned());
                    let path = format!("/{}.{}/{name}", file.package(), service.name());
                    let is_request = |message: &&DescriptorProto| request.rsplit('.').next() == Some(message.name());
                    let mut fields = file.message_type.iter().filter(is_request).flat_map(|message| &message.field);
                    let is_routed = fields.any(|field| (field.number(), field.name()) == (1, "table"))
                        && !["Status", "DescribeTable"].contains(&method.name());
                    all.rpcs.insert(path, Rpc { name, is_routed, takes_stream: method.client_streaming(), request });
                }
            }
        }
    }
    all
});

impl Descriptors {
    fn add_messages(&mut self, scope: &str, messages: &[DescriptorProto]) {
        for message in messages {
            let name = format!("{scope}.{}", message.name());
            self.add_messages(&name, &message.nested_type);
            let fields = message.field.iter().filter(|field| field.r#type() == Type::Message);
            let fields = fields.map(|field| (field.number() as u64, field.type_name().to_owned()));
            self.messages.insert(name, MessageType(fields.collect()));
        }
    }
}

impl Rpc {
    pub fn at(path: &str) -> Option<&'static Self> {
        DESCRIPTORS.rpcs.get(path)
    }

    pub fn request(&self) -> &'static MessageType {
        &DESCRIPTORS.messages[&self.request]
    }
}

impl MessageType {
    pub fn field(&self, number: u64) -> Option<&'static Self> {
        DESCRIPTORS.messages.get(self.0.get(&number)?)
    }
}
