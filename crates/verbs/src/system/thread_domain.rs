//! Thread domains, in which a provider posts without taking a lock, and rings a doorbell of its own.

use super::abi::{self, before_context, ibv_parent_domain_init_attr, ibv_pd, ibv_td, ibv_td_init_attr};
use super::{Pd, Raw};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Doorbell pages are few on a virtual function, and all of the host's programs share them. Queue pairs
/// beyond this many domains in one process take the provider's locks.
const MOST_DOMAINS: usize = 16;
static DOMAINS: AtomicUsize = AtomicUsize::new(0);

pub(super) struct ThreadDomain {
    raw: Raw<ibv_td>,
    /// Stands for `pd` when a queue pair is made in this thread domain.
    parent: Option<Raw<ibv_pd>>,
    pd: Arc<Pd>,
}

impl ThreadDomain {
    /// `None` if the provider has no thread domains, or none to spare.
    pub(super) fn new(pd: &Arc<Pd>) -> Option<Self> {
        if DOMAINS.load(Ordering::Relaxed) >= MOST_DOMAINS {
            return None;
        }
        let context = &pd.context;
        // SAFETY: the types are those members', and the attributes name live objects of this context.
        unsafe {
            let alloc = context.extended::<abi::AllocTd>(before_context::ALLOC_TD)?;
            let join = context.extended::<abi::AllocParentDomain>(before_context::ALLOC_PARENT_DOMAIN)?;
            let raw = Raw(NonNull::new(alloc(context.raw(), &mut ibv_td_init_attr { comp_mask: 0 }))?);
            DOMAINS.fetch_add(1, Ordering::Relaxed);
            let mut attr = ibv_parent_domain_init_attr { pd: pd.raw(), td: raw.get(), ..Default::default() };
            let parent = NonNull::new(join(context.raw(), &mut attr)).map(Raw);
            Some(Self { raw, parent, pd: Arc::clone(pd) })
        }
    }

    /// The parent domain, if it stands for `pd`.
    pub(super) fn parent_of(&self, pd: &Arc<Pd>) -> Option<*mut ibv_pd> {
        self.parent.as_ref().filter(|_| Arc::ptr_eq(&self.pd, pd)).map(Raw::get)
    }
}

impl Drop for ThreadDomain {
    fn drop(&mut self) {
        let context = &self.pd.context;
        // SAFETY: the type is that member's. The completion queue that owns this domain outlives the domain's
        // queue pairs.
        unsafe {
            if let Some(parent) = &self.parent {
                (context.library().ibv_dealloc_pd)(parent.get());
            }
            if let Some(dealloc) = context.extended::<abi::DeallocTd>(before_context::DEALLOC_TD) {
                dealloc(self.raw.get());
            }
        }
        DOMAINS.fetch_sub(1, Ordering::Relaxed);
    }
}
