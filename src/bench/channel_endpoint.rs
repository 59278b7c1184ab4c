//! Sets up a message channel on a chosen path, with the hellos carried over the control connection.

use super::adapter::Adapter;
use super::{Address, ConnectionParams};
use crate::host::DeviceKind;
use crate::host::numa;
use crate::model::Fault;
use rdmakit_channel::{Channel, Config, Endpoint, Error, Route};
use rdmakit_verbs::ROCE_V2_PORT;

pub struct ChannelEndpoint {
    adapter: Adapter,
    hello: Vec<u8>,
    endpoint: Option<Endpoint>,
    channel: Option<Channel>,
}

impl ChannelEndpoint {
    /// If `peer` is given, a hello that names any other address is refused.
    pub fn new(
        adapter: Adapter,
        mut config: Config,
        params: &ConnectionParams,
        peer: Option<&Address>,
    ) -> Result<Self, Fault> {
        if params.flow_label.is_some() {
            return Err(Fault::Unsupported { what: "the channel takes no --flow-label".into() });
        }
        numa::bind_to_device_node(&adapter.at.device);
        (config.traffic_class, config.service_level) = (params.traffic_class, params.service_level);
        let mut route = Route::new(adapter.at.port, adapter.at.gid_index);
        (route.pkey_index, route.mtu) = (adapter.at.pkey_index, Some(params.mtu));
        (route.peer_gid, route.peer_lid) = (peer.map(|peer| peer.gid), peer.map(|peer| peer.lid));
        route.peer_udp_port = peer.map(|peer| peer.soft.map_or(ROCE_V2_PORT, |soft| soft.udp_port));
        let endpoint = Endpoint::new(&adapter.context, route, &config)
            .map_err(|error| adapter.or_memlock(error.into(), config.locked_memory()))?;
        Ok(Self { adapter, hello: endpoint.hello(), endpoint: Some(endpoint), channel: None })
    }

    pub fn address(&self) -> Address {
        Address { hello: Some(self.hello.clone()), ..Address::of(&self.adapter) }
    }

    pub fn connect(&mut self, peer: &Address) -> Result<&mut Channel, Fault> {
        let (endpoint, hello) = self
            .endpoint
            .take()
            .zip(peer.hello.as_ref())
            .ok_or_else(|| Fault::Refused { why: "the peer offered no channel".into() })?;
        let channel = endpoint.connect(hello).map_err(|error| match error.into() {
            Fault::Verb { text, errno } => Fault::Connect { text, errno },
            other => other,
        })?;
        Ok(self.channel.insert(channel))
    }

    pub fn channel(&mut self) -> Result<&mut Channel, Fault> {
        self.channel.as_mut().ok_or(Fault::Abandoned)
    }

    pub(super) fn is_software(&self) -> bool {
        self.adapter.kind != DeviceKind::Adapter
    }
}

impl From<Error> for Fault {
    #[cold]
    fn from(error: Error) -> Self {
        match error {
            Error::Transport(status) => Self::Completion { status, vendor: 0 },
            Error::Device(ref cause) => Self::Verb { errno: cause.raw_os_error(), text: error.to_string() },
            Error::Unsupported(_) | Error::Invalid(_) | Error::TooLarge { .. } => {
                Self::Unsupported { what: error.to_string() }
            }
            _ => Self::Verb { errno: None, text: error.to_string() },
        }
    }
}
