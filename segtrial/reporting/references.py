"""The works that a methods paragraph may cite."""

REFERENCES = {
    "unet": "Ronneberger O, Fischer P, Brox T. U-Net: convolutional networks for biomedical image segmentation. "
    "MICCAI 2015.",
    "resnet18": "He K, Zhang X, Ren S, Sun J. Deep residual learning for image recognition. CVPR 2016.",
    "mean-teacher": "Tarvainen A, Valpola H. Mean teachers are better role models: weight-averaged consistency "
    "targets improve semi-supervised deep learning results. NeurIPS 2017.",
    "mixmatch": "Berthelot D, Carlini N, Goodfellow I, Papernot N, Oliver A, Raffel C. MixMatch: a holistic approach "
    "to semi-supervised learning. NeurIPS 2019.",
    "copy-paste": "Bai Y, Chen D, Li Q, Shen W, Wang Y. Bidirectional copy-paste for semi-supervised medical image "
    "segmentation. CVPR 2023.",
    "self-training": "Xie Q, Luong MT, Hovy E, Le QV. Self-training with Noisy Student improves ImageNet "
    "classification. CVPR 2020.",
    "dice-loss": "Milletari F, Navab N, Ahmadi SA. V-Net: fully convolutional neural networks for volumetric medical "
    "image segmentation. 3DV 2016.",
    "muon": "Jordan K, et al. Muon: an optimizer for hidden layers in neural networks. 2024.",
    "adamw": "Loshchilov I, Hutter F. Decoupled weight decay regularization. ICLR 2019.",
    "metrics": "Maier-Hein L, Reinke A, et al. Metrics reloaded: recommendations for image analysis validation. "
    "Nature Methods 2024;21:195-212.",
    "bootstrap": "Efron B, Tibshirani RJ. An Introduction to the Bootstrap. Chapman and Hall, 1993.",
    "bland-altman": "Bland JM, Altman DG. Statistical methods for assessing agreement between two methods of clinical "
    "measurement. Lancet 1986;1:307-310.",
    "icc": "Shrout PE, Fleiss JL. Intraclass correlations: uses in assessing rater reliability. Psychological "
    "Bulletin 1979;86:420-428.",
    "holm": "Holm S. A simple sequentially rejective multiple test procedure. Scandinavian Journal of Statistics "
    "1979;6:65-70.",
}


class Citations:
    """Numbers the works in the order in which a text first cites them."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def mark(self, key: str) -> str:
        """Such as ' [2]'. A plug-in's method or network has no reference, and gets no mark."""
        if key not in REFERENCES:
            return ""
        return f" [{self._numbers.setdefault(key, len(self._numbers) + 1)}]"

    def references(self) -> tuple[str, ...]:
        return tuple(REFERENCES[key] for key in self._numbers)
