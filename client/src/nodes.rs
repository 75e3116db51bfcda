//! The nodes that a client knows, which of them own a table's shards, and which to call next.
//!
//! Any node takes any request, so all of this is learned beside the calls, and none waits for it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use crate::link::{Dialler, Link};
use crate::proto::{OpenTableRequest, RoutingInfo, TableRequest};
use crate::route::Route;
use crate::{Error, Options, Result};

const REFRESH: Duration = Duration::from_secs(2);
/// A program that makes one short call has ended by then, and pays for no other.
const DELAY: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub(crate) struct Nodes {
    dialler: Dialler,
    given: Vec<Arc<Link>>,
    learns: bool,
    known: Mutex<Known>,
}

#[derive(Debug, Default)]
struct Known {
    are_several: bool,
    /// The members that have answered at their addresses.
    found: Vec<Arc<Link>>,
    /// When each member was first and last looked for in vain, by its id.
    sought: HashMap<String, (Instant, Instant)>,
    broken_at: HashMap<String, Instant>,
    routes: HashMap<String, Arc<Route>>,
    fresh_until: HashMap<String, Instant>,
}

impl Known {
    fn is_up(&self, link: &Arc<Link>) -> bool {
        self.found.iter().any(|found| Arc::ptr_eq(found, link)) && !self.broken_at.contains_key(&link.address)
    }

    fn member(&self, id: &str) -> Option<&Arc<Link>> {
        self.found.iter().find(|link| link.id.as_deref() == Some(id))
    }
}

impl Nodes {
    pub(crate) async fn connect(addresses: &str, options: &Options) -> Result<Arc<Self>> {
        let dialler = Dialler::new(addresses, options)?;
        let given = dialler.connect().await?;
        let known = Known { are_several: given.len() > 1, ..Known::default() }.into();
        Ok(Arc::new(Self { dialler, given, learns: !options.retry_for.is_zero(), known }))
    }

    /// Whether another node may answer when one does not.
    pub(crate) fn are_several(&self) -> bool {
        self.known().are_several
    }

    /// One that has not failed, or else the one that failed longest ago.
    pub(crate) fn any(&self) -> Arc<Link> {
        let known = self.known();
        let links = known.found.iter().chain(&self.given);
        links.min_by_key(|link| known.broken_at.get(&link.address)).expect("an address was given").clone()
    }

    pub(crate) fn pick(self: &Arc<Self>, table: &str) -> Arc<Link> {
        self.route(table).map_or_else(|| self.any(), |route| route.entry().clone())
    }

    /// The table's owners, if they are known and all within reach.
    pub(crate) fn route(self: &Arc<Self>, table: &str) -> Option<Arc<Route>> {
        let (mut known, now) = (self.known(), Instant::now());
        if self.learns && known.fresh_until.get(table).is_none_or(|until| now >= *until) {
            known.fresh_until.insert(table.to_owned(), now + REFRESH);
            tokio::spawn(self.clone().learn(table.to_owned()));
        }
        known.routes.get(table).filter(|route| route.owners().all(|link| known.is_up(link))).cloned()
    }

    /// After a passing failure, later calls prefer another node.
    pub(crate) fn failed(&self, link: &Link, error: &Error) {
        if error.is_transient() {
            let mut known = self.known();
            known.broken_at.insert(link.address.clone(), Instant::now());
            known.fresh_until.clear();
        }
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().expect("nothing panics under this lock")
    }

    async fn learn(self: Arc<Self>, table: String) {
        sleep(DELAY).await;
        let link = self.any();
        if let Err(error) = self.ask(&link, table).await {
            self.failed(&link, &error);
        }
    }

    async fn ask(&self, link: &Link, table: String) -> Result<()> {
        let routing = link.stub.clone().routing(TableRequest { table: table.clone() }).await?.into_inner();
        let unfound = self.note_members(&routing);
        join_all(Vec::from_iter(unfound.into_iter().map(|(address, id)| self.seek(address, id)))).await;
        let Some(owners) = self.owners(&routing) else { return Ok(()) };
        let request = OpenTableRequest { table: table.clone(), ..Default::default() };
        let route = Route::new(owners, link.stub.clone().open_table(request).await?.into_inner())?;
        let mut known = self.known();
        // Writers wait for what is in flight when they see another.
        if known.routes.get(&table).is_none_or(|old| **old != route) {
            known.routes.insert(table, route.into());
        }
        Ok(())
    }

    /// Forgets those that have left, and gives the address and id of each that is to be looked for.
    fn note_members(&self, routing: &RoutingInfo) -> Vec<(String, String)> {
        let (mut known, now) = (self.known(), Instant::now());
        known.are_several |= routing.nodes.len() > 1;
        known.found.retain(|link| link.id.as_ref().is_some_and(|id| routing.ids.contains(id)));
        known.sought.retain(|id, _| routing.ids.contains(id));
        let mut unfound = Vec::new();
        for (address, id) in routing.nodes.iter().zip(&routing.ids) {
            let (first, last) = known.sought.get(id).copied().unwrap_or((now, now));
            // Each try waits as long as all before it took, so an address that leads nowhere is soon left alone.
            let is_due = now - last >= last - first;
            if known.are_several && is_due && !known.member(id).is_some_and(|link| known.is_up(link)) {
                known.sought.insert(id.clone(), (first, now));
                unfound.push((address.clone(), id.clone()));
            }
        }
        unfound
    }

    async fn seek(&self, address: String, id: String) {
        let Ok(Some(link)) = timeout(REFRESH, self.dialler.find(&address, &id)).await else { return };
        let mut known = self.known();
        known.sought.remove(&id);
        known.broken_at.remove(&link.address);
        if known.member(&id).is_none() {
            known.found.push(link);
        }
    }

    fn owners(&self, routing: &RoutingInfo) -> Option<Vec<Arc<Link>>> {
        let known = self.known();
        let found = |address: &String| known.found.iter().find(|link| link.address == *address).cloned();
        routing.owners.iter().map(found).collect::<Option<Vec<_>>>().filter(|owners| !owners.is_empty())
    }
}
