//! One of each interface.

use std::sync::Arc;

use crate::admin::HostAdmin;
use crate::guest::{GuestAccess, PreviewAccess};
use crate::reports::Reports;
use crate::sandboxes::{ExternalResources, Leases, SandboxLifecycle};
use crate::storage::{Archives, SnapshotStore, TemplateStore, VolumeStore};

/// One of each interface, from which the wiring hands a front door those that it uses.
#[derive(Clone)]
pub struct Interfaces {
    pub sandboxes: Arc<dyn SandboxLifecycle>,
    pub leases: Arc<dyn Leases>,
    pub external_resources: Arc<dyn ExternalResources>,
    pub guests: Arc<dyn GuestAccess>,
    pub preview_access: Arc<dyn PreviewAccess>,
    pub snapshots: Arc<dyn SnapshotStore>,
    pub volumes: Arc<dyn VolumeStore>,
    pub templates: Arc<dyn TemplateStore>,
    pub archives: Arc<dyn Archives>,
    pub reports: Arc<dyn Reports>,
    pub admin: Arc<dyn HostAdmin>,
}
