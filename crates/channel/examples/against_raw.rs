//! Compares the channel's speed with that of bare sends, between two busy-polling threads on the soft device.
//!
//! The rounds alternate, so that a change in the machine's load falls on both alike.

use rdmakit_channel::{Channel, Config, Endpoint, Mode, Route};
use rdmakit_verbs::*;
use std::time::{Duration, Instant};

type Outcome<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const ROUNDS: usize = 21;
const DEPTH: usize = 32;
const LARGE: usize = 64 << 10;
const LARGE_COUNT: usize = 2048;
const SMALL: usize = 64;
const SMALL_COUNT: usize = 3000;
const TIMEOUT: Duration = Duration::from_secs(20);

/// The cheapest possible sends: one buffer for everything, and RNR retries in place of flow control.
struct Raw {
    qp: QueuePair,
    send_cq: CompletionQueue,
    recv_cq: CompletionQueue,
    region: MemoryRegion,
    posted: usize,
    retired: usize,
}

impl Raw {
    fn new(context: &Context) -> Outcome<Self> {
        let pd = context.alloc_pd()?;
        let (send_cq, recv_cq) = (context.create_cq(1024, None)?, context.create_cq(1024, None)?);
        let mut config = QpConfig::new(&send_cq, &recv_cq);
        (config.capacity.send_depth, config.capacity.recv_depth) = (DEPTH as u32, 512);
        let (mut qp, mut region) = (pd.create_qp(&config)?, pd.register(2 * LARGE, Access::LOCAL_WRITE)?);
        region.write_at(0, &vec![1; LARGE])?;
        (0..512).try_for_each(|_| qp.post_recv(0, region.slice(LARGE..2 * LARGE)?))?;
        Ok(Self { qp, send_cq, recv_cq, region, posted: 0, retired: 0 })
    }

    fn connect(&mut self, context: &Context, peer: QpNumber) -> Outcome<()> {
        let mut path = Path::global(GlobalRoute::new(0, context.gid_table(1)?[0].gid));
        path.soft_peer = context.soft_endpoint();
        let mtu = context.query_port(1)?.active_mtu;
        Ok(self.qp.connect(&Connection::new(path, mtu, peer, Psn::new(0), Psn::new(0)))?)
    }
}

fn next(cq: &mut CompletionQueue) -> Outcome<Completion> {
    let (mut done, start) = ([Completion::default()], Instant::now());
    while cq.poll(&mut done)? == 0 {
        if start.elapsed() > TIMEOUT {
            return Err("no completion".into());
        }
    }
    if done[0].status().is_success() { Ok(done[0]) } else { Err(done[0].status().to_string().into()) }
}

trait Messenger: Send {
    fn put(&mut self, len: usize) -> Outcome<()>;
    fn get(&mut self) -> Outcome<()>;
}

impl Messenger for Raw {
    fn put(&mut self, len: usize) -> Outcome<()> {
        if self.posted - self.retired == DEPTH {
            self.retired = next(&mut self.send_cq)?.id() as usize;
        }
        self.posted += 1;
        let request = SendRequest::send(self.region.slice(0..len)?);
        let signal = self.posted.is_multiple_of(DEPTH / 4);
        Ok(self.qp.post_send(&if signal { request.signalled(self.posted as u64) } else { request })?)
    }

    fn get(&mut self) -> Outcome<()> {
        next(&mut self.recv_cq)?;
        Ok(self.qp.post_recv(0, self.region.slice(LARGE..2 * LARGE)?)?)
    }
}

/// A channel that sends in place, or copies each message from `source`.
struct ChannelEnd {
    channel: Channel,
    source: Option<Vec<u8>>,
}

impl Messenger for ChannelEnd {
    fn put(&mut self, len: usize) -> Outcome<()> {
        let (sender, _) = self.channel.halves();
        if let Some(source) = &self.source {
            return Ok(sender.send(&source[..len])?);
        }
        sender.reserve()?;
        Ok(sender.commit(len)?)
    }

    fn get(&mut self) -> Outcome<()> {
        Ok(self.channel.recv()?.map(drop).ok_or("the channel ended")?)
    }
}

fn contexts() -> Outcome<[Context; 2]> {
    let config = SoftConfig::new("127.0.0.1:0".parse()?);
    Ok([Context::open_soft(&config)?, Context::open_soft(&config)?])
}

fn raw() -> Outcome<[Raw; 2]> {
    let [near, far] = contexts()?;
    let (mut a, mut b) = (Raw::new(&near)?, Raw::new(&far)?);
    a.connect(&far, b.qp.number())?;
    b.connect(&near, a.qp.number())?;
    Ok([a, b])
}

fn channel(copies: bool) -> Outcome<[ChannelEnd; 2]> {
    let mut config = Config::default();
    (config.mode, config.depth, config.timeout) = (Mode::BusyPoll, DEPTH as u32, Some(TIMEOUT));
    let [a, b] = contexts()?.map(|context| Endpoint::new(&context, Route::new(1, 0), &config));
    let (a, b) = (a?, b?);
    let (hello_a, hello_b) = (a.hello(), b.hello());
    let channels = [a.connect(&hello_b)?, b.connect(&hello_a)?];
    let mut ends = channels.map(|channel| ChannelEnd { channel, source: Some(vec![1; LARGE]) });
    // A buffer that was never written is the kernel's one page of zeros, which would flatter the figure.
    gigabits(&mut ends)?;
    ends.iter_mut().filter(|_| !copies).for_each(|end| end.source = None);
    Ok(ends)
}

fn gigabits([a, b]: &mut [impl Messenger; 2]) -> Outcome<f64> {
    std::thread::scope(|scope| {
        let sink = scope.spawn(|| (0..LARGE_COUNT).try_for_each(|_| b.get()).and_then(|()| b.put(1)));
        let start = Instant::now();
        (0..LARGE_COUNT).try_for_each(|_| a.put(LARGE))?;
        a.get()?;
        let seconds = start.elapsed().as_secs_f64();
        sink.join().map_err(|_| "the sink panicked")??;
        Ok((LARGE_COUNT * LARGE * 8) as f64 / seconds / 1e9)
    })
}

fn round_trip_us([a, b]: &mut [impl Messenger; 2]) -> Outcome<f64> {
    std::thread::scope(|scope| {
        let echo = scope.spawn(|| (0..SMALL_COUNT).try_for_each(|_| b.get().and_then(|()| b.put(SMALL))));
        let trip = |_| {
            let start = Instant::now();
            a.put(SMALL).and_then(|()| a.get()).map(|()| start.elapsed().as_secs_f64() * 1e6)
        };
        let trips = (0..SMALL_COUNT).map(trip).collect::<Outcome<_>>()?;
        echo.join().map_err(|_| "the echo panicked")??;
        Ok(median(trips))
    })
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> Outcome<()> {
    let (mut raw, mut in_place, mut copying) = (raw()?, channel(false)?, channel(true)?);
    let (mut rates, mut trips) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        rates.push([gigabits(&mut raw)?, gigabits(&mut in_place)?, gigabits(&mut copying)?]);
        trips.push([round_trip_us(&mut raw)?, round_trip_us(&mut in_place)?, round_trip_us(&mut copying)?]);
    }
    println!("medians of {ROUNDS} rounds    64 KiB: Gb/s  of raw    64 B round trip: us  of raw");
    for (column, name) in ["raw sends", "reserve and commit", "send"].into_iter().enumerate() {
        let figure = |rounds: &[[f64; 3]]| median(rounds.iter().map(|round| round[column]).collect());
        let ratio =
            |rounds: &[[f64; 3]]| median(rounds.iter().map(|round| round[column] / round[0]).collect());
        let (rate, trip) = ((figure(&rates), ratio(&rates)), (figure(&trips), ratio(&trips)));
        println!("{name:22} {:13.1} {:7.2} {:22.2} {:7.2}", rate.0, rate.1, trip.0, trip.1);
    }
    Ok(())
}
