"""A batch for mmdet's detectors."""

import torch


def detection_samples(size):
    from mmdet.structures import DetDataSample
    from mmdet.structures.mask import BitmapMasks
    from mmengine.structures import InstanceData

    sample = DetDataSample(metainfo={"img_shape": size, "ori_shape": size, "scale_factor": (1.0, 1.0)})
    sample.gt_instances = InstanceData(
        bboxes=torch.tensor([[8.0, 10, 50, 60], [2, 3, 125, 95]]),
        labels=torch.tensor([1, 7]),
        masks=BitmapMasks((torch.rand(2, *size) > 0.5).byte().numpy(), *size),
    )
    return {"inputs": [torch.randint(256, (3, *size), dtype=torch.uint8)], "data_samples": [sample]}
