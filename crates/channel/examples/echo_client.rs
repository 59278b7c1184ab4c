//! Sends "hello" to the echo server, and prints the reply.

use rdmakit_channel::{Channel, Config, DeviceChoice, Result};

fn main() -> Result<()> {
    let mut config = Config::default();
    if std::env::args().any(|word| word == "--soft") {
        config.device = DeviceChoice::Soft;
    }
    let address = std::env::args().nth(1).expect("usage: echo_client ADDRESS:PORT [--soft]");
    let mut channel = Channel::connect(address, &config)?;
    channel.send(b"hello")?;
    if let Some(reply) = channel.recv()? {
        println!("{}", reply.escape_ascii());
    }
    channel.close()
}
