//! Lets hosts write to the bucket and read from it, and deletes what nothing needs any more.

use mayfly_fleet::protocol::calls::{BeginUpload, Fetched, Object, Parcel};
use mayfly_types::{Code, OrgId, Result};

use crate::db::connection::{begin, commit};
use crate::db::{directory, saved};
use crate::state::control::Control;

fn parcel(control: &Control, org: &OrgId, objects: Vec<Object>) -> Parcel {
    let key_of = |scope: &OrgId| control.vault.derive(&format!("chunks of {scope}"));
    Parcel {
        bucket: control.bucket_access.clone(),
        own_key: key_of(org),
        built_in_key: key_of(&OrgId::system()),
        objects,
    }
}

pub async fn begin_upload(control: &Control, host: &str, upload: BeginUpload) -> Result<Option<Parcel>> {
    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    let Some(org) = saved::begin(&db, host, &upload, control.now()).await? else { return Ok(None) };
    let missing = saved::objects(&db, &upload.item, true).await?;
    commit(db).await?;
    Ok(Some(parcel(control, &org, missing)))
}

pub async fn finish_upload(control: &Control, host: &str, item: &str) -> Result<()> {
    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    saved::finish(&db, host, item).await?;
    commit(db).await
}

pub async fn fetch(control: &Control, subject: &str) -> Result<Option<Fetched>> {
    let db = control.db().await?;
    let Some(portable) = directory::portable(&db, &control.vault, subject).await? else { return Ok(None) };
    let item = &portable.saved.item;
    if !saved::is_complete(&db, &item.id).await? {
        return Err(Code::BucketFailed.with(format!("not all of {subject} is in the bucket")));
    }
    let parcel = parcel(control, &item.org, saved::objects(&db, &item.id, false).await?);
    Ok(Some(Fetched { portable, parcel }))
}

/// Returns once all that only this item needed is confirmed gone from the bucket, and tells whether there was any.
pub async fn release(control: &Control, host: &str, item: &str) -> Result<bool> {
    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    let was_there = saved::release(&db, host, item, control.now()).await?;
    commit(db).await?;
    drop(connection);
    let had_garbage = delete_garbage(control, Some(item)).await?;
    Ok(was_there || had_garbage)
}

/// Deletes the garbage that one item has left, or all. Tells whether there was any.
pub async fn delete_garbage(control: &Control, of_item: Option<&str>) -> Result<bool> {
    let mut was_any = false;
    loop {
        let objects = saved::garbage(&control.db().await?, of_item).await?;
        if objects.is_empty() {
            return Ok(was_any);
        }
        control.bucket.delete(objects.clone()).await?;
        saved::forget_garbage(&control.db().await?, &objects).await?;
        was_any = true;
    }
}
