//! A server's disks, on the controllers that servers have.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

/// The controller that a disk is attached to.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Bus {
    Virtio,
    Nvme,
    Ahci,
    VirtioScsi,
    Megasas,
    Usb,
}

/// A way in which a disk is broken.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    /// Every write gives an error.
    FailsWrites,
    /// Every write seems to succeed, and is forgotten.
    LosesWrites,
}

/// A disk, kept in a file.
#[derive(Debug, Clone)]
pub struct Disk {
    pub path: PathBuf,
    pub serial: String,
    pub bus: Bus,
    pub sector_bytes: u32,
    pub fault: Option<Fault>,
    /// The disk's place in the firmware's boot order.
    pub boot_index: Option<u32>,
}

impl Disk {
    /// Makes a disk from a sparse file of zeros.
    pub fn blank(directory: &Path, serial: &str, bus: Bus, gigabytes: u64) -> Self {
        let path = directory.join(format!("{serial}.raw"));
        let length = gigabytes * 1_000_000_000 / 4096 * 4096 + 4096;
        File::create_new(&path).unwrap().set_len(length).unwrap();
        Self { path, serial: serial.into(), bus, sector_bytes: 512, fault: None, boot_index: None }
    }

    /// Copies an image to the start of the disk, as `dd` would.
    pub fn holding(self, image: &Path) -> Self {
        std::io::copy(&mut File::open(image).unwrap(), &mut self.open()).unwrap();
        self
    }

    /// Gives the disk this place in the firmware's boot order.
    pub fn booting(self, index: u32) -> Self {
        Self { boot_index: Some(index), ..self }
    }

    pub fn open(&self) -> File {
        File::options().read(true).write(true).open(&self.path).unwrap()
    }

    pub fn last_written(&self) -> std::time::SystemTime {
        self.path.metadata().unwrap().modified().unwrap()
    }

    /// How much of the disk has ever been written.
    pub fn written_bytes(&self) -> u64 {
        self.path.metadata().unwrap().blocks() * 512
    }

    /// Where a partition begins, counting from 1, by a GPT in the usual place.
    pub fn partition_offset(&self, number: u64) -> u64 {
        let mut first_sector = [0; 8];
        let sector = u64::from(self.sector_bytes);
        let entry = 2 * sector + (number - 1) * 128;
        self.open().read_exact_at(&mut first_sector, entry + 32).unwrap();
        u64::from_le_bytes(first_sector) * sector
    }

    /// The QEMU block node that holds the data, with the fault if there is one.
    fn storage_node(&self) -> Value {
        let file = json!({"driver": "file", "filename": self.path, "discard": "unmap", "cache": {"no-flush": true}});
        match self.fault {
            None => file,
            Some(Fault::FailsWrites) => {
                json!({"driver": "blkdebug", "image": file, "inject-error": [{"event": "write_aio", "iotype": "write"}]})
            }
            Some(Fault::LosesWrites) => {
                json!({"driver": "null-co", "size": self.path.metadata().unwrap().len(), "read-zeroes": true})
            }
        }
    }

    /// The arguments that attach the disk. `index` keeps its names apart from those of the server's other disks.
    pub(super) fn qemu_arguments(&self, index: usize) -> Vec<String> {
        let Self { serial, sector_bytes, .. } = self;
        let node = format!("disk{index}");
        let backend = json!({"driver": "raw", "node-name": node, "discard": "unmap", "file": self.storage_node()});
        let (controller, device) = match self.bus {
            Bus::Virtio => (None, "virtio-blk-pci,werror=report".into()),
            Bus::Nvme => (None, "nvme".into()),
            Bus::Ahci => (Some("ahci"), format!("ide-hd,bus=hba{index}.0,werror=report")),
            Bus::VirtioScsi => (Some("virtio-scsi-pci"), format!("scsi-hd,bus=hba{index}.0,werror=report")),
            Bus::Megasas => (Some("megasas-gen2"), format!("scsi-hd,bus=hba{index}.0,werror=report")),
            Bus::Usb => (Some("qemu-xhci"), format!("usb-storage,bus=hba{index}.0")),
        };
        let boot = self.boot_index.map_or(String::new(), |index| format!(",bootindex={index}"));
        let sectors = format!("logical_block_size={sector_bytes},physical_block_size={sector_bytes}");

        let mut arguments = vec!["-blockdev".into(), backend.to_string()];
        if let Some(model) = controller {
            arguments.extend(["-device".into(), format!("{model},id=hba{index}")]);
        }
        arguments.extend(["-device".into(), format!("{device},drive={node},serial={serial},{sectors}{boot}")]);
        arguments
    }
}
