"""The plain ways to compute fewer positions, with no data: a resize, and token merging for timm's ViTs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def resized(model: nn.Module, side: int) -> nn.Module:
    """The model behind a bilinear resize."""
    return nn.Sequential(nn.Upsample(side, mode="bilinear"), model)


class TokenMerging(nn.Module):
    """ToMe (Bolya et al., 2023): each layer merges the `count` pairs of tokens whose keys are most alike."""

    def __init__(self, vit: nn.Module, count: int) -> None:
        super().__init__()
        self.vit, self.count = vit, count

    def forward(self, images: Tensor) -> Tensor:
        vit = self.vit
        patches = vit.patch_embed(images)
        x = torch.cat([vit.cls_token.expand(len(patches), -1, -1), patches], 1) + vit.pos_embed
        sizes = x.new_ones(*x.shape[:2], 1)
        for block in vit.blocks:
            qkv = block.attn.qkv(block.norm1(x)).unflatten(2, (3, block.attn.num_heads, -1))
            q, k, v = qkv.permute(2, 0, 3, 1, 4)
            attended = F.scaled_dot_product_attention(q, k, v, sizes.log().mT[:, None])
            x = x + block.attn.proj(attended.transpose(1, 2).flatten(2))
            sums = self._merged(torch.cat([x * sizes, sizes], 2), k.mean(1))
            x, sizes = sums[..., :-1] / sums[..., -1:], sums[..., -1:]
            x = x + block.mlp(block.norm2(x))
        return vit.forward_head(vit.norm(x))

    def _merged(self, sums: Tensor, keys: Tensor) -> Tensor:
        """Add some of the even tokens to their nearest odd ones. The class token stays first."""
        keys = F.normalize(keys, dim=2)
        likeness, nearest = (keys[:, 2::2] @ keys[:, 1::2].mT).max(2, keepdim=True)
        order = likeness.argsort(1, descending=True)
        going, staying = order[:, : self.count], order[:, self.count :].sort(1).values
        even, targets = sums[:, 2::2], nearest.gather(1, going).expand(-1, -1, sums.shape[2])
        odd = sums[:, 1::2].scatter_add(1, targets, even.take_along_dim(going, 1))
        return torch.cat([sums[:, :1], even.take_along_dim(staying, 1), odd], 1)
