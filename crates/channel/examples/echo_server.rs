//! Accepts one channel, and sends each message back.

use rdmakit_channel::{Config, DeviceChoice, Listener, Result};

fn main() -> Result<()> {
    let mut config = Config::default();
    if std::env::args().any(|word| word == "--soft") {
        config.device = DeviceChoice::Soft;
    }
    let address = std::env::args().nth(1).expect("usage: echo_server ADDRESS:PORT [--soft]");
    let (mut channel, _) = Listener::bind(address, &config)?.accept()?;
    let (sender, receiver) = channel.halves();
    while let Some(message) = receiver.recv()? {
        sender.send(message)?;
    }
    channel.close()
}
