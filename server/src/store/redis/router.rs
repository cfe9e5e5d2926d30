//! Takes a job to the primary of its hash tag, and after its keys when they move.

use std::sync::{Arc, atomic::Ordering};

use tokio::sync::{oneshot, watch};

use super::{
    Link, StoreError,
    address::Endpoint,
    control::MAX_REDIRECTS,
    node::{Answer, Job, Mode, Node},
    script::Undo,
    topology::{Layout, Redirect},
};
use crate::store::{Check, Outcome};

#[derive(Default)]
struct Routes {
    /// By tag. It is empty until the layout is first known.
    primaries: Vec<Option<Arc<Node>>>,
    /// Those, and the nodes that redirections have lately led to.
    nodes: Vec<Arc<Node>>,
}

impl Routes {
    fn node(&mut self, endpoint: &Endpoint, link: &Arc<Link>) -> Arc<Node> {
        self.nodes.iter().find(|node| node.station.endpoint == *endpoint).cloned().unwrap_or_else(|| {
            let node = Arc::new(Node::new(endpoint.clone(), link));
            self.nodes.push(node.clone());
            node
        })
    }

    fn apply(&mut self, layout: &Layout, link: &Arc<Link>) {
        self.primaries = layout.0.iter().map(|primary| Some(self.node(primary.as_ref()?, link))).collect();
        self.nodes.retain(|node| {
            node.is_wanted.swap(false, Ordering::Relaxed) || layout.tag_on(&node.station.endpoint).is_some()
        });
    }
}

pub struct Router {
    pub link: Arc<Link>,
    routes: watch::Sender<Routes>,
}

impl Router {
    pub fn new(link: Link) -> Self {
        let this = Self { link: Arc::new(link), routes: watch::Sender::default() };
        this.reroute();
        this
    }

    fn reroute(&self) {
        if let Some(layout) = &*self.link.topology.layout.borrow() {
            self.routes.send_modify(|routes| routes.apply(layout, &self.link));
        }
    }

    /// Keeps the routes and the `up` gauge current.
    pub async fn follow(self: Arc<Self>) {
        let mut layout = self.link.topology.layout.clone();
        loop {
            tokio::select! {
                Ok(()) = layout.changed() => self.reroute(),
                () = self.link.health_changed.notified() => {}
            }
            let is_up = |primary: &Option<Arc<Node>>| primary.as_ref().is_some_and(|node| node.station.breaker.is_up());
            let is_up = self.routes.borrow().primaries.iter().all(is_up);
            self.link.meters.up.set(u8::from(is_up));
            if !is_up {
                self.link.topology.doubt();
            }
        }
    }

    /// Checks of one tag can share a script. Outside a cluster, all can.
    pub fn tag(&self, check: &Check) -> u8 {
        if self.link.address.is_cluster() { check.key.tag() } else { 0 }
    }

    /// Whether any of these checks is sure to fail.
    pub fn is_down_for(&self, checks: &[Check]) -> bool {
        let routes = self.routes.borrow();
        let mut primaries = checks.iter().filter_map(|check| routes.primaries.get(usize::from(self.tag(check))));
        primaries.any(|primary| primary.as_ref().is_none_or(|node| node.station.breaker.is_open()))
    }

    /// Runs checks of one tag as a whole. `None` means that they did not run, because the tag is moving and no node has
    /// all the keys of their script.
    pub async fn deliver(&self, checks: &[Check], undos: &[Undo], mode: Mode) -> Result<Option<Outcome>, StoreError> {
        let tag = checks.first().map_or(0, |check| self.tag(check));
        let mut detour = None;
        for _ in 0..MAX_REDIRECTS {
            let (answer, answered) = oneshot::channel();
            let job = Job { checks: checks.to_vec(), undos: undos.to_vec(), tag, mode, answer };
            match detour.take() {
                Some((endpoint, mode)) => self.submit_to(&endpoint, Job { mode, ..job })?,
                None => {
                    if let Some(job) = self.submit(job)? {
                        let _ = self.routes.subscribe().wait_for(|routes| !routes.primaries.is_empty()).await;
                        self.submit(job)?;
                    }
                }
            }
            detour = match answered.await.map_err(|_| StoreError::Unavailable)? {
                Answer::Ran(outcome) => return Ok(Some(outcome)),
                Answer::Redirected(Redirect::Scattered) => return Ok(None),
                Answer::Redirected(Redirect::Moved(to)) => Some((to, mode)),
                Answer::Redirected(Redirect::Ask(to)) => Some((to, Mode::Asking)),
                Answer::Retired => None,
            };
        }
        Err(StoreError::Unavailable)
    }

    /// Hands the job back if the layout is not yet known.
    fn submit(&self, job: Job) -> Result<Option<Job>, StoreError> {
        match self.routes.borrow().primaries.get(usize::from(job.tag)) {
            Some(primary) => primary.as_ref().ok_or(StoreError::Unavailable)?.submit(job).map(|()| None),
            None => Ok(Some(job)),
        }
    }

    fn submit_to(&self, endpoint: &Endpoint, job: Job) -> Result<(), StoreError> {
        let mut result = Ok(());
        self.routes.send_modify(|routes| {
            let node = routes.node(endpoint, &self.link);
            node.is_wanted.store(true, Ordering::Relaxed);
            result = node.submit(job);
        });
        result
    }
}
