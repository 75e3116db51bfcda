//! A graph's nodes in small clusters, which tell a new node where to look for its neighbours.
//!
//! A node joins the cluster with the nearest centroid, and k-means parts a cluster that has grown too large.
//! So nothing is trained in advance, and the clusters follow data that drifts.

use super::block::compare_all;
use super::code::{Code, Codes, Measure, Probe, Rank};
use super::kmeans::Centroids;

/// A new node is compared with this many times the square root of all the nodes. Linking time grows with it,
/// and a search needs a narrower beam.
const COMPARED: f64 = 12.0;
/// A third as many will do once the centroids score this many times the nearest, as they soon do in easy data.
const FAR: f64 = 1.5;
/// A cluster is parted when it has one in this many of the nodes compared, unless it is `SMALL`.
const VISITS: usize = 12;
/// In a smaller cluster, too many of a block's lanes would be empty.
const SMALL: usize = 128;
const TRAINING_ROUNDS: usize = 2;

struct Cluster {
    /// Just the one.
    centroid: Codes,
    members: Vec<u32>,
}

pub struct Clusters {
    dimensions: usize,
    clusters: Vec<Cluster>,
    nodes: usize,
}

/// The members of a cluster, and the new nodes that are to be compared with them, by their places in the batch.
pub type Visit = (Vec<u32>, Vec<u32>);

impl Clusters {
    pub fn new(dimensions: usize) -> Self {
        let mut all = Self { dimensions, clusters: Vec::new(), nodes: 0 };
        all.push(&vec![0.0; dimensions], Vec::new());
        all
    }

    /// Adds a batch of nodes, and says which clusters each should visit.
    pub fn add<'c>(&mut self, batch: &[u32], code: impl Fn(u32) -> Code<'c>) -> Vec<Visit> {
        self.part_the_large(&code);
        let (wanted, mut visitors) = (self.compared(), vec![Vec::new(); self.clusters.len()]);
        let (mut homes, mut nearest) = (Vec::with_capacity(batch.len()), Vec::new());
        let probes = batch.iter().map(|&node| Probe::new(code(node), Measure::Euclidean, self.dimensions));
        let centroid = |cluster: u32| self.clusters[cluster as usize].centroid.get(0);
        compare_all(probes, self.clusters.len(), centroid, |seeker| {
            nearest.clear();
            nearest.extend(seeker.found());
            nearest.sort_unstable();
            let (mut compared, far) = (0, Rank::of(FAR * nearest[0].rank().score()));
            for near in &nearest {
                if compared >= if near.rank() > far { wanted / 3 } else { wanted } {
                    break;
                }
                visitors[near.node() as usize].push(homes.len() as u32);
                compared += self.clusters[near.node() as usize].members.len();
            }
            homes.push(nearest[0].node() as usize);
        });
        batch.iter().zip(homes).for_each(|(&node, home)| self.clusters[home].members.push(node));
        self.nodes += batch.len();
        let visited = self.clusters.iter().zip(visitors).filter(|(_, visitors)| !visitors.is_empty());
        visited.map(|(cluster, visitors)| (cluster.members.clone(), visitors)).collect()
    }

    fn compared(&self) -> usize {
        (COMPARED * (self.nodes as f64).sqrt()) as usize + 2 * SMALL
    }

    fn part_the_large<'c>(&mut self, code: impl Fn(u32) -> Code<'c>) {
        let most = (self.compared() / VISITS).max(SMALL);
        let large: Vec<_> = self.clusters.extract_if(.., |cluster| cluster.members.len() > most).collect();
        for Cluster { members, .. } in large {
            let mut codes = Codes::new(self.dimensions, members.len());
            members.iter().map(|&node| code(node)).for_each(|code| code.prefetch());
            members.iter().for_each(|&node| codes.push(code(node)));
            let centroids = Centroids::train(&codes, 2 * members.len() / most, TRAINING_ROUNDS);
            let mut parts = vec![Vec::new(); centroids.count()];
            members.iter().zip(centroids.assign(&codes)).for_each(|(&node, part)| parts[part].push(node));
            for (at, part) in parts.iter().enumerate() {
                // Nodes that k-means cannot part are cut up, and share a centroid.
                let size = if part.len() == members.len() { most / 2 } else { members.len() };
                part.chunks(size).for_each(|members| self.push(centroids.get(at), members.to_vec()));
            }
        }
    }

    fn push(&mut self, values: &[f32], members: Vec<u32>) {
        let centroid = Centroids::new(values.to_vec(), self.dimensions).into_codes();
        self.clusters.push(Cluster { centroid, members });
    }
}
