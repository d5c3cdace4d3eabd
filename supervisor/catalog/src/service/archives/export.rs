//! Exports one snapshot or volume as an archive.

use std::io::Write;
use std::sync::Arc;

use mayfly_tenancy::Caller;
use mayfly_tenancy::events::Act;
use mayfly_types::{Mib, Result};

use crate::archive::{Header, Writer};
use crate::model::item::{Class, Item};
use crate::service::attachments::Writers;
use crate::service::catalog::Catalog;

/// Writes an archive when it is called. The call blocks.
pub type Export = Box<dyn FnOnce(Box<dyn Write + Send>) -> Result<()> + Send>;

impl Catalog {
    pub async fn export_snapshot(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<Export> {
        self.find_for(caller, Class::Snapshot, id).await?;
        let (item, hold) = self.open_saved(&caller.org.id, Class::Snapshot, id).await?;
        let contents = Box::new(item.saved()?.clone());
        let environment = self.environment(&item).await?;
        let files = contents.files();
        let sandbox_id = item.source.clone().unwrap_or(String::new().into());
        self.log_export(caller, item).await?;
        Ok(Box::new(move |target| {
            let mut archive = Writer::new(target, &Header::Snapshot { sandbox_id, contents, environment })?;
            for file in &files {
                archive.add(&format!("manifests/{file}"), &hold.manifest(*file)?.encode())?;
            }
            for chunk in hold.chunks_of(&files)? {
                archive.add(&format!("chunks/{chunk}"), &hold.chunk(chunk)?)?;
            }
            archive.finish()?;
            Ok(())
        }))
    }

    pub async fn export_volume(&self, caller: &Caller, name: &str, writers: &dyn Writers) -> Result<Export> {
        let mut item = self.find_for(caller, Class::Volume, name).await?;
        item.require_open_to(caller)?;
        let copy = self.store.scratch()?;
        self.disk.require_any_room()?;
        self.copy_volume(&item.id, &copy, Mib(0), writers).await?;
        item.space.cover(&copy.metadata()?);
        let header = Header::Volume { name: item.name.clone(), size_mb: item.space.size_mb };
        self.log_export(caller, item).await?;
        Ok(Box::new(move |target| {
            let mut archive = Writer::new(target, &header)?;
            archive.add_file("volume", &copy)?;
            archive.finish()?;
            Ok(())
        }))
    }

    async fn log_export(&self, caller: &Caller, item: Item) -> Result<()> {
        let act = Act::by(caller, self.now());
        Ok(self
            .ledger
            .write_even_if_full("event", move |db| item.log(db, &act, "exported", serde_json::json!({})))
            .await?)
    }
}
