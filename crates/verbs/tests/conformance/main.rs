//! The conformance suite, which runs on both providers. The `system` cases use the first active port that
//! libibverbs lists, connected to itself, and are skipped aloud where there is none or it lacks a feature.
//! They run again on each profile of the test adapter.

mod adapter;
mod buffers;
mod errors;
mod events;
mod extras;
mod fixture;
mod queues;
mod transfers;

use fixture::{Skip, Target};
use libtest_mimic::{Arguments, Completion, Trial};

type Case = (&'static str, fn(&Target) -> Result<(), Skip>);

#[macro_export]
macro_rules! cases {
    ($($case:ident),* $(,)?) => {
        pub const CASES: &[$crate::Case] = &[$((stringify!($case), $case)),*];
    };
}

fn main() {
    let targets = [
        ("soft-ipv4", Target::Soft { address: "127.0.0.1:0", offload: true }),
        ("soft-ipv6", Target::Soft { address: "[::1]:0", offload: true }),
        ("soft-unbatched", Target::Soft { address: "127.0.0.1:0", offload: false }),
        ("system", Target::System { classic_post: false }),
        ("system-classic", Target::System { classic_post: true }),
    ];
    let cases =
        [transfers::CASES, queues::CASES, events::CASES, errors::CASES, buffers::CASES, extras::CASES]
            .concat();
    let trials = targets.into_iter().flat_map(|(provider, target)| {
        cases.iter().map(move |&(name, case)| {
            Trial::ignorable_test(format!("{provider}::{name}"), move || {
                Ok(case(&target)
                    .map_or_else(|Skip(why)| Completion::ignored_with(why), |()| Completion::Completed))
            })
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.chain(adapter::trials(&cases)).collect()).exit();
}
