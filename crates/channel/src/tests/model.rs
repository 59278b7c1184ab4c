//! Model-checks the channel: every interleaving of two ends' threads and their devices, at small depths.
//!
//! The threads call the real engine as `wait` does, but one step at a time, so that a device can move between
//! any two.

use super::sim::{Byte, End, pair};
use crate::engine::{BEFORE_SLEEP, Piece, Step, Want};
use crate::flow::{CONTROL_SLOTS, Shortage};
use crate::header::Kind;
use crate::wire::Half;
use stateright::{Checker, HasDiscoveries, Model, Property};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};

/// Every message is a run of these, so each byte shows its own position.
const BYTES: [u8; 8] = [1, 2, 3, 4, 5, 6, 7, 8];

const OVERFLOW: &str = "3: the send queue never overflows";
const LOST_WAKE_UP: &str = "5: no wake-up is lost";
const DEFERRED_GRANT: &str = "a grant waits for a slot";
const NO_SLOT: &str = "a sender has a credit and no slot";

#[derive(Clone)]
struct Scenario {
    depths: [u32; 2],
    /// The lengths of the messages that each end sends. A direction with none has no threads.
    messages: [&'static [usize]; 2],
    /// Whether a message's later pieces go through the backlog, as after a time-out.
    defers: bool,
    before_sleep: &'static [Step],
    merged: bool,
    /// Lets others move only while a thread does not hold the lock, or four threads have too many states.
    whole_turns: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Thread {
    Calling,
    /// The thread holds the engine's lock, and this step of `before_sleep` is next.
    Preparing(usize),
    Asleep,
    Done,
}

#[derive(Clone, Debug, Hash)]
struct Side {
    engine: End,
    threads: [Thread; 2],
    sent: usize,
    read: usize,
    holding: Option<Piece<Byte>>,
    grants: u32,
    misread: bool,
}

#[derive(Clone, Debug)]
struct World([Side; 2]);

impl Hash for World {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.hash(hasher);
    }
}

/// The checker itself tells states apart by their hashes.
impl PartialEq for World {
    fn eq(&self, other: &Self) -> bool {
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        hasher.hash_one(self) == hasher.hash_one(other)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Run(usize, Half),
    Deliver(usize),
    Acknowledge(usize),
}

impl Scenario {
    fn new(depths: [u32; 2], messages: [&'static [usize]; 2]) -> Self {
        Self {
            depths,
            messages,
            defers: false,
            before_sleep: &BEFORE_SLEEP,
            merged: false,
            whole_turns: false,
        }
    }

    fn total(&self, side: usize) -> usize {
        self.messages[side].iter().sum()
    }

    fn window(&self, side: usize) -> u32 {
        self.depths[side] - CONTROL_SLOTS
    }

    /// Where the message that has byte `at` ends.
    fn message_end(&self, side: usize, at: usize) -> Option<usize> {
        let mut ends =
            self.messages[side].iter().scan(0, |end, len| Some(*end + len).inspect(|new| *end = *new));
        ends.find(|&end| end > at)
    }

    fn want(&self, index: usize, side: &Side, half: Half) -> Want {
        match half {
            Half::Receiver => Want::Piece,
            Half::Sender if side.sent < self.total(index) => Want::Room,
            Half::Sender => Want::Receipt,
        }
    }

    fn run(&self, index: usize, side: &mut Side, half: Half) {
        let want = self.want(index, side, half);
        let next = match side.threads[half as usize] {
            Thread::Preparing(at) => {
                side.engine.step(self.before_sleep[at]);
                if at + 1 < self.before_sleep.len() {
                    side.threads[half as usize] = Thread::Preparing(at + 1);
                    return;
                }
                if side.engine.park(want) { Thread::Asleep } else { self.act(index, side, want) }
            }
            _ => match side.holding.take_if(|_| half == Half::Receiver) {
                Some(piece) => {
                    side.engine.release(piece);
                    Thread::Calling
                }
                None => {
                    if want == Want::Receipt {
                        side.engine.finish();
                    }
                    if !side.engine.attempt(want) {
                        side.threads[half as usize] = Thread::Preparing(0);
                        return;
                    }
                    self.act(index, side, want)
                }
            },
        };
        side.threads[half as usize] = next;
        side.engine.wake_sleepers();
    }

    fn act(&self, index: usize, side: &mut Side, want: Want) -> Thread {
        match want {
            Want::Room => {
                let end = self.message_end(index, side.sent).unwrap();
                match side.engine.send_piece(&BYTES[side.sent..end]) {
                    Ok(Some(rest)) if self.defers => {
                        side.engine.defer(rest);
                        side.sent = end;
                    }
                    Ok(_) => side.sent += 1,
                    Err(_) => return Thread::Done,
                }
            }
            Want::Piece => {
                let Ok(Some(piece)) = side.engine.take_piece() else { return Thread::Done };
                let last = self.message_end(1 - index, side.read) == Some(side.read + 1);
                side.misread |= piece.buffer[..piece.len] != [BYTES[side.read]] || piece.last != last;
                (side.holding, side.read) = (Some(piece), side.read + 1);
            }
            Want::Receipt | Want::Ended | Want::Flushed => return Thread::Done,
        }
        Thread::Calling
    }

    fn is_stuck(&self, world: &World) -> bool {
        let mut actions = Vec::new();
        self.actions(world, &mut actions);
        actions.is_empty()
    }

    /// Whether each of the sender's credits is in exactly one place.
    fn credits_add_up(&self, from: &End, to: &End, window: u32) -> bool {
        let spent = from.wire.on_the_way().chain(to.wire.unpolled()).filter(|header| header.kind.is_data());
        let returning =
            to.wire.on_the_way().chain(from.wire.unpolled()).map(|header| u32::from(header.credits));
        from.flow.balances().0 + spent.count() as u32 + to.flow.balances().1 + returning.sum::<u32>()
            == window
    }

    /// Whether a sleeper would get anywhere if it polled after all.
    fn oversleeps(&self, index: usize, side: &Side) -> bool {
        let mut engine = side.engine.clone();
        engine.step(Step::PollSend);
        engine.step(Step::PollRecv);
        [Half::Sender, Half::Receiver].into_iter().any(|half| {
            let useful = engine.ready(self.want(index, side, half)) || !engine.wire.is_quiet();
            side.threads[half as usize] == Thread::Asleep && useful
        })
    }
}

fn each(world: &World, holds: impl Fn(usize, &Side, &Side) -> bool) -> bool {
    holds(0, &world.0[0], &world.0[1]) && holds(1, &world.0[1], &world.0[0])
}

impl Model for Scenario {
    type State = World;
    type Action = Action;

    fn init_states(&self) -> Vec<World> {
        let start =
            self.messages.map(|messages| if messages.is_empty() { Thread::Done } else { Thread::Calling });
        let [a, b] = pair(self.depths);
        vec![World([(a, start), (b, [start[1], start[0]])].map(|(mut engine, threads)| {
            engine.wire.merged = self.merged.then_some(0);
            Side { engine, threads, sent: 0, read: 0, holding: None, grants: 0, misread: false }
        }))]
    }

    fn actions(&self, world: &World, actions: &mut Vec<Action>) {
        for (index, Side { engine, threads, .. }) in world.0.iter().enumerate() {
            let locked = threads.iter().any(|thread| matches!(thread, Thread::Preparing(_)));
            let runnable = |&half: &Half| match threads[half as usize] {
                Thread::Preparing(_) => true,
                Thread::Calling => !locked,
                Thread::Asleep => !locked && engine.wire.readable(half),
                Thread::Done => false,
            };
            let halves = [Half::Sender, Half::Receiver].into_iter();
            actions.extend(halves.filter(runnable).map(|half| Action::Run(index, half)));
            actions.extend(engine.wire.on_the_way().next().map(|_| Action::Deliver(index)));
            actions.extend((engine.wire.acked < engine.wire.delivered).then_some(Action::Acknowledge(index)));
        }
    }

    fn next_state(&self, world: &World, action: Action) -> Option<World> {
        let mut world = world.clone();
        match action {
            Action::Run(index, half) => {
                let side = &mut world.0[index];
                self.run(index, side, half);
                while self.whole_turns && matches!(side.threads[half as usize], Thread::Preparing(_)) {
                    self.run(index, side, half);
                }
            }
            Action::Deliver(index) => {
                let [from, to] = world.0.get_disjoint_mut([index, 1 - index]).ok()?;
                from.grants += u32::from(from.engine.wire.on_the_way().next()?.kind == Kind::Credits);
                from.engine.wire.deliver(&mut to.engine.wire);
            }
            Action::Acknowledge(index) => drop(world.0[index].engine.wire.acknowledge()),
        }
        Some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        type P = Property<Scenario>;
        vec![
            P::always("1: every send finds a receive, and credits add up", |model, world| {
                each(world, |index, side, peer| {
                    !side.engine.wire.met_rnr
                        && model.credits_add_up(&side.engine, &peer.engine, model.window(1 - index))
                })
            }),
            P::always("2: unread control sends fit their reserve", |_, world| {
                each(world, |_, side, peer| {
                    let unread = side.engine.wire.unpolled().chain(peer.engine.wire.on_the_way());
                    unread.filter(|header| !header.kind.is_data()).count() <= CONTROL_SLOTS as usize
                })
            }),
            P::always(OVERFLOW, |_, world| each(world, |_, side, _| !side.engine.wire.overflowed)),
            P::always("4: a flush would fit the completion queues", |_, world| {
                each(world, |_, side, _| {
                    let wire = &side.engine.wire;
                    wire.sends.len().max(wire.receives + wire.arrived.len()) <= wire.depth
                })
            }),
            P::always(LOST_WAKE_UP, |model, world| {
                !model.is_stuck(world) || each(world, |index, side, _| !model.oversleeps(index, side))
            }),
            P::always("6: nothing stops before the end", |model, world| {
                !model.is_stuck(world)
                    || each(world, |index, side, _| {
                        let done = side.threads == [Thread::Done; 2] && side.engine.alive().is_ok();
                        done && side.read == model.total(1 - index)
                    })
            }),
            P::always("7: each grant answers over half a window of data", |model, world| {
                each(world, |index, side, _| side.grants * (model.window(index) / 2 + 1) <= side.read as u32)
            }),
            P::always(
                "8: no buffer is lost, and closing leaves none waiting for a signal",
                |model, world| {
                    each(world, |index, Side { engine, holding, .. }, _| {
                        let wire = &engine.wire;
                        let sending = wire.sends.iter().filter(|send| send.payload.is_some()).count();
                        let ours = engine.buffers_held() + holding.iter().count();
                        let tail_signalled = wire.sends.back().is_none_or(|send| send.post.signalled);
                        ours + sending + wire.receives + wire.arrived.len()
                            == wire.depth + model.window(index) as usize
                            && (tail_signalled || !engine.flow.confirmed())
                    })
                },
            ),
            P::always("messages arrive whole and in order", |_, world| {
                each(world, |_, side, _| !side.misread)
            }),
            P::always("a receipt means that everything was read", |model, world| {
                each(world, |index, side, peer| {
                    !side.engine.flow.confirmed() || peer.read == model.total(index) && peer.holding.is_none()
                })
            }),
            P::sometimes(DEFERRED_GRANT, |_, world| {
                world.0.iter().any(|side| side.engine.flow.grant_needs_slot())
            }),
            P::sometimes(NO_SLOT, |_, world| {
                world.0.iter().any(|side| side.engine.flow.shortage() == Some(Shortage::Slots))
            }),
        ]
    }
}

/// Explores every state. `reached` names the corner cases that the scenario must reach.
fn verify(scenario: Scenario, reached: &[&'static str]) {
    let checker = scenario.checker().spawn_dfs().join();
    for (name, path) in checker.discoveries() {
        assert!([DEFERRED_GRANT, NO_SLOT].contains(&name), "{name} fails after {:?}", path.into_actions());
    }
    reached.iter().for_each(|name| drop(checker.assert_any_discovery(name)));
    println!("{} states", checker.unique_state_count());
}

fn refute(scenario: Scenario, property: &'static str) {
    let checker = scenario.checker().finish_when(HasDiscoveries::AnyOf([property].into())).spawn_dfs().join();
    checker.assert_any_discovery(property);
}

fn one_way() -> Scenario {
    Scenario::new([4, 4], [&[1, 3, 1], &[]])
}

#[test]
fn the_invariants_hold_with_a_window_of_one() {
    verify(one_way(), &[DEFERRED_GRANT, NO_SLOT]);
}

#[test]
fn the_invariants_hold_both_ways_at_once() {
    verify(Scenario { whole_turns: true, ..Scenario::new([4, 4], [&[2], &[1]]) }, &[NO_SLOT]);
}

#[test]
fn the_invariants_hold_with_unsignalled_and_unsolicited_sends() {
    verify(Scenario::new([7, 7], [&[5], &[]]), &[NO_SLOT]);
}

#[test]
fn the_invariants_hold_with_unequal_depths_and_a_backlog() {
    verify(Scenario { defers: true, ..Scenario::new([5, 6], [&[4, 2], &[]]) }, &[NO_SLOT]);
}

#[test]
fn merging_the_two_windows_overflows_the_send_queue() {
    refute(Scenario { merged: true, ..one_way() }, OVERFLOW);
}

#[test]
fn leaving_out_either_second_poll_loses_a_wake_up() {
    use Step::*;
    for before_sleep in [&[TakeEvents, ArmSend, ArmRecv, PollSend], &[TakeEvents, ArmSend, ArmRecv, PollRecv]]
    {
        refute(Scenario { before_sleep, ..one_way() }, LOST_WAKE_UP);
    }
}
