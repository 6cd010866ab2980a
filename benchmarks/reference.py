"""The plain MONAI way of doing each stage: the BTCV recipe, with MONAI's own transforms and metrics."""

from typing import Any

import torch
from monai import transforms as mt
from monai.data import CacheDataset, MetaTensor, list_data_collate
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.metrics import DiceMetric
from monai.networks.nets import UNETR

from segpilot.config import Config
from segpilot.datasets.cases import Case

KEYS = ["image", "label"]


def files(case: Case) -> dict[str, Any]:
    return {"image": case.images[0], "label": case.label}


def preprocessing(config: Config) -> list[Any]:
    return [
        mt.LoadImaged(KEYS, ensure_channel_first=True, allow_missing_keys=True),
        mt.Orientationd(KEYS, "RAS", labels=None, allow_missing_keys=True),
        mt.Spacingd(KEYS, config.preprocess.spacing, mode=("bilinear", "nearest"), allow_missing_keys=True),
        mt.ScaleIntensityRanged("image", *config.preprocess.window_of(0), 0, 1, clip=True),
        mt.CropForegroundd(KEYS, "image", allow_missing_keys=True),
    ]


def dataset(config: Config, cases: list[Case]) -> CacheDataset:
    augmentation = [
        mt.RandCropByPosNegLabeld(KEYS, "label", config.patch_size, 1, 1, config.train.batch_size, "image"),
        *(mt.RandFlipd(KEYS, 0.1, axis) for axis in range(3)),
        mt.RandRotate90d(KEYS, 0.1, max_k=3),
        mt.RandShiftIntensityd("image", 0.1, prob=0.5),
    ]
    chain = mt.Compose([*preprocessing(config), *augmentation])
    return CacheDataset([files(case) for case in cases], chain, num_workers=2, progress=False)


def batch(cached: CacheDataset, index: int) -> dict[str, Any]:
    return list_data_collate([cached[index % len(cached)]])


class Trainer:
    """fp32, and a look at the loss on every step."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config, self.device = config, device
        self.network = UNETR(1, config.num_classes, config.patch_size, **config.model.arguments).to(device)
        self.optimizer = torch.optim.AdamW(self.network.parameters(), **config.optimizer.arguments)
        self.loss = DiceCELoss(to_onehot_y=True, softmax=True)

    def step(self, image: torch.Tensor, label: torch.Tensor) -> float:
        torch.set_float32_matmul_precision("highest")
        loss = self.loss(self.network(image.to(self.device)), label.to(self.device))
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    @torch.no_grad()
    def predict(self, case: Case) -> torch.Tensor:
        torch.set_float32_matmul_precision("highest")
        chain = mt.Compose(preprocessing(self.config))
        data = chain({"image": case.images[0]})
        image, overlap = data["image"][None].to(self.device), self.config.inference.overlap
        scores = sliding_window_inference(image, self.config.patch_size, 4, self.network.eval(), overlap, "gaussian")
        return way_back(scores[0], data, chain).cpu()


def dice(scores: torch.Tensor, label: torch.Tensor) -> list[float]:
    predicted = mt.AsDiscrete(argmax=True, to_onehot=len(scores))(scores)
    true = mt.AsDiscrete(to_onehot=len(scores))(label)
    return DiceMetric(include_background=False)([predicted], [true])[0].tolist()


def way_back(scores: torch.Tensor, data: dict[str, Any], chain: mt.Compose) -> torch.Tensor:
    invert = mt.Invertd("scores", chain, "image", nearest_interp=False, device=scores.device)
    return invert(data | {"scores": MetaTensor(scores)})["scores"].argmax(0)
