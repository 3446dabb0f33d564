//! Gives a request its model: loads it, and under `--memory` first makes room for it.
//!
//! Busy models must fit together with a KV cache of one whole context each, so a running request never runs out of
//! memory. Idle models keep only their weights, and the worker unloads them when a KV cache grows into their room.

use std::sync::{Arc, PoisonError};

use tokio::sync::OwnedMutexGuard;
use tokio::task::spawn_blocking;

use crate::catalog::{CatalogEntry, ModelLease};
use crate::error::{ApiError, LoadError, LoadFailure};
use crate::footprint::Footprint;
use crate::model::LoadedModel;
use crate::model_files::ModelFiles;
use crate::server::Server;

/// The right to claim memory, which requests get in the order of their arrival.
type Turn = OwnedMutexGuard<()>;

impl Server {
    /// The model for one request. One that must wait for memory holds a slot meanwhile.
    pub async fn lease(self: &Arc<Self>, entry: &Arc<CatalogEntry>) -> Result<Arc<ModelLease>, ApiError> {
        let _slot = self.config.memory.map(|_| self.take_slots(1)).transpose()?;
        Ok(self.load(entry).await?)
    }

    /// Loads a model unless it is loaded. After a failure, the next call tries again.
    pub async fn load(self: &Arc<Self>, entry: &Arc<CatalogEntry>) -> Result<Arc<ModelLease>, LoadError> {
        let loaded = match self.config.memory {
            Some(bound) => self.load_within(entry, bound).await,
            None => self.load_unbounded(entry).await,
        };
        loaded.map_err(|cause| LoadError { model: entry.name.clone(), cause: Box::new(cause) })
    }

    async fn load_unbounded(self: &Arc<Self>, entry: &Arc<CatalogEntry>) -> Result<Arc<ModelLease>, LoadFailure> {
        let loading = entry.loading.clone().lock_owned().await;
        if let Some(lease) = entry.lease() {
            return Ok(lease);
        }
        let files = self.open_files(entry).await?;
        Ok(self.build(entry, files, loading).await?.0)
    }

    async fn load_within(
        self: &Arc<Self>,
        entry: &Arc<CatalogEntry>,
        bound: usize,
    ) -> Result<Arc<ModelLease>, LoadFailure> {
        // Before the turn, so that neither a download nor a model that can never fit holds up other requests.
        let mut opened = None;
        if entry.loaded().is_none() {
            let _loading = entry.loading.lock().await;
            opened = Some(self.open_files(entry).await?);
        }
        let turn = self.turn.clone().lock_owned().await;
        if let Some(footprint) = entry.loaded().map(|model| model.footprint.clone()) {
            self.wait_for_busy_models(entry, &footprint, bound).await;
        }
        if let Some(lease) = entry.lease() {
            return Ok(lease);
        }
        let files = match opened {
            Some(files) => files,
            None => self.open_files(entry).await?,
        };
        self.wait_for_busy_models(entry, &files.footprint, bound).await;
        self.unload_idle_models(&files.footprint, bound);
        let (lease, _turn) = self.build(entry, files, turn).await?;
        // Only now is the size of its KV cache known. It has read no weights yet.
        self.wait_for_busy_models(entry, &lease.footprint, bound).await;
        Ok(lease)
    }

    /// Waits until `entry`, with this footprint, fits beside the other busy models.
    async fn wait_for_busy_models(&self, entry: &CatalogEntry, footprint: &Footprint, bound: usize) {
        let fits = || {
            let mut others = self.catalog.loaded();
            others.retain(|other| other.requests > 0 && other.model.name != entry.name);
            Footprint::busy_bytes(others.iter().map(|other| &other.model.footprint).chain([footprint])) <= bound
        };
        while !fits() {
            self.catalog.became_idle.notified().await;
        }
    }

    fn unload_idle_models(&self, incoming: &Footprint, bound: usize) {
        let fits = || {
            let loaded = self.catalog.loaded();
            Footprint::loaded_bytes(loaded.iter().map(|other| &other.model.footprint).chain([incoming])) <= bound
        };
        while !fits() && self.catalog.unload_least_recent().is_some() {}
    }

    async fn open_files(self: &Arc<Self>, entry: &Arc<CatalogEntry>) -> Result<ModelFiles, LoadFailure> {
        let (server, entry) = (self.clone(), entry.clone());
        spawn_blocking(move || ModelFiles::open(&entry, &server.config)).await?
    }

    /// It goes on if the request that began it is dropped, and holds `lock` to its end.
    async fn build(
        self: &Arc<Self>,
        entry: &Arc<CatalogEntry>,
        files: ModelFiles,
        lock: Turn,
    ) -> Result<(Arc<ModelLease>, Turn), LoadFailure> {
        let (server, entry) = (self.clone(), entry.clone());
        let build = move || {
            let metrics = || {
                let mut by_name = server.model_metrics.lock().unwrap_or_else(PoisonError::into_inner);
                by_name.entry(entry.name.clone()).or_insert_with(|| server.metrics.add_model(&entry.name)).clone()
            };
            let file = files.model.clone();
            let model = LoadedModel::load(&entry, files, &server.config, &server.worker, metrics)?;
            Ok((entry.set_loaded(file, model), lock))
        };
        spawn_blocking(build).await?
    }
}
